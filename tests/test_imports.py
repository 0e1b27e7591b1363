"""The package's import graph, with imports for type checking and inside functions. `make lint` checks its layers."""

import graphlib

import grimp


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("jaxformer", cache_dir=None)
    assert graph.direct_import_exists(importer="jaxformer", imported="jaxformer.api")  # Only for type checking.
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # Its CycleError lists a circle.
