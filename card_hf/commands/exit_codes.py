"""What a command exits with, apart from 0."""

GATE_FAILED = 1
BAD_INPUT = 2
CRASHED = 3
INTERRUPTED = 130
PIPE_CLOSED = 141
