"""The server behind `processes.py`. It imports what is slow once, and forks a copy of itself for each request.

It imports nothing of ours, so each copy imports tensorkeep as a new program would.
"""

import gc
import importlib
import os
import pickle
import signal
import socket
import sys


def serve():
    """Returns only in a copy, with the code to run. The copy then ends as any interpreter does."""
    requests, modules = socket.socket(fileno=int(sys.argv[1])), sys.argv[2:]
    before = dict(os.environ)
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    set_by_imports = dict(os.environ.items() - before.items())
    sys.stdout.flush()
    sys.stderr.flush()

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody waits for the parents of the copies.
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _fork_copy(socket.socket(fileno=descriptors[0]), descriptors[1:], set_by_imports)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)  # The tests have ended.


def _fork_copy(connection, streams, set_by_imports):
    """The client is sent two lines: the copy's id, and later its status, which only its parent can learn."""
    with connection.makefile("rb") as file:
        request = pickle.load(file)
    if copy := os.fork():
        try:
            for stream in streams:
                os.close(stream)
            connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(copy, 0)[1]))
        finally:
            os._exit(0)

    if request["start_new_session"]:
        os.setsid()
    with connection:
        connection.sendall(b"%d\n" % os.getpid())
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdout.reconfigure(line_buffering=os.isatty(1))
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(set_by_imports | request["env"])
    # Copies that drew the same numbers would agree with each other without any checkpoint.
    sys.modules["torch"].default_generator.seed()
    importlib.import_module("numpy.random").seed()
    return _code_of(request["command"])


def _code_of(command):
    sys.orig_argv = command
    if command[1] == "-c":
        sys.argv = ["-c", *command[3:]]
        return compile(command[2], "<string>", "exec")
    sys.argv = command[1:]
    sys.modules["__main__"].__file__ = script = os.path.abspath(command[1])
    sys.path[0] = os.path.dirname(script)
    with open(script, "rb") as file:
        return compile(file.read(), script, "exec")
