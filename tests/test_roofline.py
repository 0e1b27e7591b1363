"""The roofline benchmark's reading of XLA's dumps."""

from roofline import Operation, operations

# From JAX 0.12.1's dump of `fori_loop(0, 50, lambda _, x: x @ b, a)`, without the counter and the metadata.
LOOP = """
%wrapped_dot_computation (param_0.1: f32[2,3], param_1.1: f32[3,3]) -> f32[2,3] {
  %param_0.1 = f32[2,3]{1,0} parameter(0)
  %param_1.1 = f32[3,3]{1,0} parameter(1)
  ROOT %dot.0 = f32[2,3]{1,0} dot(%param_0.1, %param_1.1), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}

%region_0.1 (arg_tuple.1: (s32[], f32[2,3], f32[3,3])) -> (s32[], f32[2,3], f32[3,3]) {
  %arg_tuple.1 = (s32[], f32[2,3]{1,0}, f32[3,3]{1,0}) parameter(0)
  %fused = f32[2,3]{1,0} fusion(%arg_tuple.1#1, %arg_tuple.1#2), kind=kLoop, calls=%wrapped_dot_computation
  %plain = f32[2,3]{1,0} dot(%arg_tuple.1#1, %arg_tuple.1#2), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
"""


def test_a_matmul_of_a_loops_state_has_its_flops_and_bytes():
    found = dict(operations(LOOP))
    expected = Operation("matmul, 2 x 3 x 3", flops=2 * 2 * 3 * 3, size=4 * (6 + 9 + 6))
    assert found["fused"] == found["plain"] == expected
