"""A real terminal, for a command to run on."""

import fcntl
import os
import struct
import termios


class Terminal:
    def __init__(self, lab, *arguments):
        self.fd, self.theirs = os.openpty()
        self.resize(30, 100)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs)
        self.process = lab.popen("setsid", "--ctty", lab.program, *arguments, env={"SHELL": "/bin/sh"}, **streams)
        self.seen = b""

    def resize(self, rows, columns):
        fcntl.ioctl(self.fd, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def type(self, text):
        os.write(self.fd, text.encode())

    def expect(self, text):
        while text.encode() not in self.seen:
            self.seen += os.read(self.fd, 4096)
        self.seen = self.seen.partition(text.encode())[2]
