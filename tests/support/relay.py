"""A replacement for the `asctool` executable in shell scripts under test.

It forwards the command to the pytest process, which has already imported torch. It reads all of standard input first,
so the commands of a pipeline run sequentially.
"""

import marshal
import os
import socket
import sys

if __name__ == "__main__":
    address, *arguments = sys.argv[1:]
    request = arguments, sys.stdin.buffer.read(), os.getcwd(), dict(os.environ)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        connection.sendall(marshal.dumps(request))
        connection.shutdown(socket.SHUT_WR)
        stdout, stderr, exit_code = marshal.loads(connection.makefile("rb").read())
    sys.stderr.buffer.write(stderr)
    sys.stdout.buffer.write(stdout)
    sys.exit(exit_code)
