"""Import-linter's contracts see cycles between packages, but not between their modules."""

from graphlib import TopologicalSorter

import grimp

from dtfl_flower import PACKAGES


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("dtfl_flower", *PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    TopologicalSorter(imports).prepare()  # Its CycleError names the modules.
