import os
import time

import psutil
import torch

from tests.support.ranks import on_ranks, wait_until
from txl_dist.cluster import busy_cores


def go_from_quiet_to_busy_and_back():
    torch.set_num_threads(2)
    cores, load, seconds = len(os.sched_getaffinity(0)), [0], [0]

    def seconds_of_others(_):
        seconds[0] += load[0] * busy_cores.SECONDS_BETWEEN_LOOKS
        return seconds[0]

    busy_cores.SECONDS_BETWEEN_LOOKS = 0.01
    busy_cores._seconds_of_others = seconds_of_others
    threads = psutil.Process().num_threads
    with busy_cores.sharing_busy_cores():
        load[0] = cores - 2
        quiet = threads()
        time.sleep(0.1)
        assert threads() == quiet
        load[0] = cores - 1
        wait_until(lambda: threads() == quiet + 2 * cores, "more OpenMP threads than cores")
        load[0] = 0
        wait_until(lambda: threads() == quiet, "their end")


def test_idle_teams_exist_only_while_others_need_the_cores():
    on_ranks(1, go_from_quiet_to_busy_and_back).ok()
