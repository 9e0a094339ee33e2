"""Runs a command in a real process, and kills it just before one of its changes to the disk.

The processes are forked from a server that has done the imports, so each costs only its own work.
"""

import multiprocessing
import os
import signal
import sys

PRELOADED = [
    "pytest",
    "dvc.repo",
    "dvc.repo.index",
    "dvc.parsing",
    "dvc.stage.cache",
    "dvc.data_cloud",
    "dvc.cachemgr",
    "dvc_data.hashfile.state",
    "dvc_data.index",
    "networkx",
    "scmrepo.git.backend.dulwich",
    "dulwich.porcelain",
    "threatscope.cli.main",
    "threatscope.cli.projects",
    "threatscope.pipeline.project.adding",
]
CHANGES = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir"}


def start(folder, arguments, kill_at=None, every_change=False):
    """The started process. It dies just before its step number `kill_at`, if it has so many.

    A step is the first change that each of our statements makes, or one to a `.dvc` file; or else `every_change`.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    process = context.Process(target=_main, args=(str(folder), list(map(str, arguments)), kill_at, every_change))
    process.start()
    return process


def run(folder, arguments, kill_at=None, every_change=False):
    """The exit status, which is -SIGKILL for a process that was killed."""
    process = start(folder, arguments, kill_at, every_change)
    process.join()
    return process.exitcode


def _main(folder, arguments, kill_at, every_change):
    from threatscope.cli.main import main

    steps = set()

    def watch(event, details):
        if event not in CHANGES or (event == "open" and not details[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        if event == "os.mkdir" and os.path.isdir(details[0]):  # noqa: PTH112
            return
        steps.add(len(steps) if every_change else (_our_calls(), str(details[0]).endswith(".dvc")))
        if len(steps) > kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    os.chdir(folder)
    sys.argv = ["threatscope", *arguments]
    if kill_at is not None:
        sys.addaudithook(watch)
    main()


def _our_calls():
    calls, frame = [], sys._getframe()
    while frame := frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("threatscope.pipeline.project."):
            calls.append((frame.f_code.co_name, frame.f_lineno))
    return tuple(calls)
