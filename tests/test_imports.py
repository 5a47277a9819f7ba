"""No module imports itself by way of others, not even from inside a function."""

import graphlib

import grimp


def test_there_is_no_import_cycle():
    graph = grimp.build_graph("prefect_horovod", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "prefect_horovod.agent.runtime.stop" in imports["prefect_horovod.agent.runtime.upkeep"]
    graphlib.TopologicalSorter(imports).prepare()
