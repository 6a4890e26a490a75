"""Two gloo processes on loopback. They are started once for a test file, and run its scenarios."""

import datetime
import faulthandler
import functools
import os
import sys
import traceback
import warnings

import pytest
import torch
from torch import distributed, multiprocessing

import bpext


class Scenarios(dict):
    """Functions of the rank, by name. `prepare(name)` may skip one, or filter its warnings."""

    def __init__(self, prepare=None):
        self.prepare = prepare

    def __call__(self, **variants):
        """Register a function, once for each set of keyword arguments."""

        def register(function):
            for name, options in (variants or {"": {}}).items():
                self[f"{function.__name__} {name}".strip()] = functools.partial(function, **options)
            return function

        return register

    def run(self, folder):
        """Returns each rank's outcomes, for `assert_passed`."""
        multiprocessing.spawn(self._run_on_rank, (folder,), nprocs=2)
        return [torch.load(folder / f"rank{rank}") for rank in range(2)]

    def as_tests(self):
        """Returns the fixture `outcomes` and a test of each scenario, for the file to name."""

        @pytest.fixture(scope="module")
        def outcomes(tmp_path_factory):
            return self.run(tmp_path_factory.mktemp("ranks"))

        @pytest.mark.parametrize("name", self)
        def test_on_two_ranks(outcomes, name):
            assert_passed(outcomes, name)

        return outcomes, test_on_two_ranks

    def _run_on_rank(self, rank, folder):
        faulthandler.dump_traceback_later(300, exit=True)  # A rank that hangs then shows where.
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        torch.set_num_threads(1)
        warnings.simplefilter("error", bpext.BpextWarning)
        outcomes, groups = {}, []
        for number, (name, function) in enumerate(self.items()):
            # A group for each scenario keeps one failure from derailing the others.
            store, timeout = (folder / f"store{number}").as_uri(), datetime.timedelta(seconds=20)
            distributed.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
            # torch 2.6 can hang when a gloo group is freed right after its last collective.
            groups.append(distributed.group.WORLD)
            distributed.barrier()  # A rank that skips at once would leave the other connecting.
            torch.manual_seed(0)
            try:
                with warnings.catch_warnings():
                    if self.prepare is not None:
                        self.prepare(name)
                    function(rank)
                distributed.barrier()
                outcomes[name] = ""
            except pytest.skip.Exception:
                outcomes[name] = None
            except (Exception, pytest.fail.Exception):
                outcomes[name] = f"rank {rank}: {traceback.format_exc()}"
            distributed.destroy_process_group()
        torch.save(outcomes, folder / f"rank{rank}")
        os._exit(0)  # Returning would free the groups, and could hang after all.


def assert_passed(outcomes, name):
    if outcomes[0][name] is None:
        pytest.skip("an optional package is missing, or this torch cannot shard on the CPU")
    failures = "".join(outcome[name] for outcome in outcomes)
    assert not failures, failures
