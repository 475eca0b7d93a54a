"""Imports the frameworks once, and then runs each program that it is sent in a fork.

Those imports take longer than most programs do. A job is a line of JSON on stdin. The answer is
two lines: the id of the program's process group, and then its exit code.
"""

import gc
import json
import os
import runpy
import sys


def import_frameworks():
    gc.disable()  # collecting would take a third of the time
    import lightning  # noqa: F401
    import torch._dynamo  # noqa: F401
    from transformers import GPT2LMHeadModel, LlamaForCausalLM, Trainer  # noqa: F401

    gc.freeze()
    gc.enable()


def fork_for_each_job():
    """Returns only in a fork, with its job."""
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            os.setpgid(0, 0)
            return json.loads(line)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    sys.exit()


def run(argv, folder, environment, stdout, stderr):
    import huggingface_hub.constants

    for descriptor, path in enumerate([os.devnull, stdout, stderr]):
        with open(path, "w" if descriptor else "r") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(folder)
    os.environ.update(environment)
    # The library has read this variable already.
    huggingface_hub.constants.HF_HUB_OFFLINE = os.environ.get("HF_HUB_OFFLINE") == "1"
    sys.argv, sys.path[0] = argv, os.path.dirname(argv[0])
    runpy.run_path(argv[0], run_name="__main__")


if __name__ == "__main__":
    import_frameworks()
    run(**fork_for_each_job())
