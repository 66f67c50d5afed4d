"""Running the tests that need a GPU on the null driver, where every value is zero.

All of their code runs, the expressions of their assertions too, but no comparison can fail. Any other error does, and
so does any fault that the driver finds.
"""

import ast
import sys
from importlib.machinery import PathFinder, SourceFileLoader

from gradloom.core import distributed_compat


class _AssertsAsExpressions(ast.NodeTransformer):
    def visit_Assert(self, node):
        return ast.copy_location(ast.Expr(node.test), node)


class _Loader(SourceFileLoader):
    def get_code(self, name):  # Never from, or to, the cache that other runs share.
        tree = _AssertsAsExpressions().visit(ast.parse(self.get_source(name)))
        return compile(tree, self.path, "exec")


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if not name.startswith("tests.") or name.startswith("tests.cuda"):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


def _never_failing(check):
    def unchecked(*args, **kwargs):
        try:
            check(*args, **kwargs)
        except AssertionError:
            return
        except RuntimeError:
            # Even empty tensors differ here, and torch can't say by how much.
            if args[0].numel():
                raise

    return unchecked


def turn_value_checks_off():
    import pytest
    import torch

    import gradloom.testing
    from gradloom.testing import pool
    from tests.cuda import symmetric

    sys.meta_path.insert(0, _Finder)
    torch.testing.assert_close = _never_failing(torch.testing.assert_close)
    gradloom.testing.assert_gradients_equal = _never_failing(gradloom.testing.assert_gradients_equal)
    distributed_compat.symmetric_buffer = symmetric.symmetric_buffer

    # Ranks tell their engines apart by a number that they broadcast, which must really arrive.
    start = torch.distributed.init_process_group
    with_gloo = {"nccl": "cpu:gloo,cuda:nccl"}
    torch.distributed.init_process_group = lambda backend, **options: start(with_gloo.get(backend, backend), **options)

    # An error that only a value on the device would cause never comes.
    expecting = pytest.RaisesExc.__exit__
    pytest.RaisesExc.__exit__ = lambda self, kind, *rest: kind is None or expecting(self, kind, *rest)

    run = pool.RankPool.run
    pool.RankPool.run = lambda self, size, fn, *args, **kwargs: run(self, size, _without_faults, fn, *args, **kwargs)


def _without_faults(fn, *args, **kwargs):
    """A pool's ranks are killed in the end, so they never get to report theirs."""
    from tests.cuda import null

    result = fn(*args, **kwargs)
    assert not (faults := null.take_faults()), faults
    return result
