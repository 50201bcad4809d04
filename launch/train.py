"""`txl train`, as a script for deepspeed, torchrun, mpiexec, srun or plain python."""

import sys

from txl_dist.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
