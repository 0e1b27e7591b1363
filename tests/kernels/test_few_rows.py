import numpy as np
import pytest

from jaxformer.kernels.few_rows import times_few_rows


@pytest.mark.parametrize("rows", [(5,), (2, 3), (3, 4)])
def test_it_is_the_plain_product_whether_or_not_the_rows_are_padded(rows):
    matrix, x = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((7, 9), (*rows, 9)))
    np.testing.assert_allclose(times_few_rows(matrix, x, np.float32), x.astype(np.float64) @ matrix.T, atol=1e-5)
