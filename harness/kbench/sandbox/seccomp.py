"""A system call filter: no network, no reaching into other processes, no leaving the group."""

import ctypes
import errno
import fcntl
import os
import socket
import struct
from collections.abc import Sequence

from kbench.sandbox import linux

# The audit code of each architecture, and its column in the tables below, where 0 is no call.
ARCHITECTURES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}

_REFUSED = {
    "ptrace": (101, 117), "process_vm_readv": (310, 270), "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438), "kcmp": (312, 272), "perf_event_open": (298, 241),
    "bpf": (321, 280), "userfaultfd": (323, 282), "io_uring_setup": (425, 425),
    "mount": (165, 40), "umount2": (166, 39), "pivot_root": (155, 41), "chroot": (161, 51),
    "open_tree": (428, 428), "fsopen": (430, 430), "mount_setattr": (442, 442),
    "unshare": (272, 97), "setns": (308, 268), "open_by_handle_at": (304, 265),
    "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219),
    "shmget": (29, 194), "shmat": (30, 196), "msgget": (68, 186), "semget": (64, 190),
    "mq_open": (240, 180), "setpriority": (141, 140), "sched_setscheduler": (144, 119),
}  # fmt: skip
# These report success and do nothing. Build tools make process groups, and every process must
# stay in the one that is stopped and killed as a whole, on the cores it was given.
_IGNORED = {"setpgid": (109, 154), "setsid": (112, 157), "sched_setaffinity": (203, 122)}
# Landlock does not guard a file's mode, owner, times or attributes.
_FILE_METADATA = {
    "chmod": (90, 0), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452),
    "chown": (92, 0), "fchown": (93, 55), "lchown": (94, 0), "fchownat": (260, 54),
    "utime": (132, 0), "utimes": (235, 0), "futimesat": (261, 0), "utimensat": (280, 88),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7), "setxattrat": (463, 463),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16),
    "removexattrat": (466, 466), "file_setattr": (469, 469),
}  # fmt: skip
# Without namespaces, these reach the files, processes and IPC objects of the same user.
_SHARED = {
    "truncate": (76, 45), "sched_setattr": (314, 274), "sched_setparam": (142, 118),
    "ioprio_set": (251, 30), "shmctl": (31, 195), "msgsnd": (69, 189), "msgrcv": (70, 188),
    "msgctl": (71, 187), "semop": (65, 193), "semctl": (66, 191), "semtimedop": (220, 192),
    "mq_unlink": (241, 181),
}  # fmt: skip
# Each takes its target's id first.
_SIGNALS = {
    "kill": (62, 129), "tkill": (200, 130), "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138), "rt_tgsigqueueinfo": (297, 240),
}  # fmt: skip
# A descriptor's owner is sent signals, a lease blocks others' opens, and flags are metadata.
_FCNTLS = {"F_SETOWN": fcntl.F_SETOWN, "F_SETOWN_EX": 15, "F_SETLEASE": fcntl.F_SETLEASE}
_IOCTLS = {
    "FIOSETOWN": 0x8901, "SIOCSPGRP": 0x8902, "FS_IOC_SETFLAGS": 0x40086602,
    "FS_IOC_FSSETXATTR": 0x401C5820, "FS_IOC_ENABLE_VERITY": 0x40806685,
}  # fmt: skip
_FCNTL, _IOCTL, _PIDFD_SEND_SIGNAL = (72, 25), (16, 29), (424, 424)
_OPEN, _OPENAT, _OPENAT2 = (2, 0), (257, 56), (437, 437)
_SOCKET, _SOCKETPAIR, _CONNECT = (41, 198), (53, 199), (42, 203)
_CLONE, _CLONE3, _PRLIMIT = (56, 220), (435, 435), (302, 261)
_NEW_USER_NAMESPACE, _X32 = 1 << 28, 1 << 30

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, (16, 24, 32)
_ERRNO, _ALL_BITS = 0x00050000, 0xFFFFFFFF
_ALLOW, _REFUSE = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, _ERRNO | errno.EPERM)

Instruction = tuple[int, int, int, int]  # Operation, jump if true, jump if false, operand.
Rules = dict[tuple[int, int], list[Instruction]]


class _Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("code", ctypes.c_char_p))


def restrict(*, own_namespaces: bool, guard_signals: bool = False) -> None:
    """`guard_signals` is for hosts where no other guard keeps signals inside the sandbox."""
    # The CUDA driver needs local sockets. Datagram ones could send to a path without connecting.
    local_only = [
        (_LOAD, 0, 0, _ARGUMENTS[0]), (_IF_EQUAL, 1, 0, socket.AF_UNIX), _REFUSE,
        *_allow_only(1, [socket.SOCK_STREAM, socket.SOCK_SEQPACKET], mask=0xF),
    ]  # fmt: skip
    rules: Rules = {numbers: [_REFUSE] for numbers in _REFUSED.values()}
    rules |= {numbers: [fail(0)] for numbers in _IGNORED.values()}
    rules |= {_SOCKET: local_only, _SOCKETPAIR: local_only}
    rules[_CLONE] = _allow_only(0, [0], mask=_NEW_USER_NAMESPACE)
    rules[_CLONE3] = [fail(errno.ENOSYS)]  # Its flags cannot be read here; libc then uses clone.
    if not own_namespaces:
        rules |= _beside_landlock()
    if guard_signals:
        # A filter cannot tell the sandbox's later children from strangers, so they are left out.
        own = _allow_only(0, [0, os.getpid(), -os.getpgrp()])
        rules |= dict.fromkeys(_SIGNALS.values(), own) | {_PIDFD_SEND_SIGNAL: [_REFUSE]}
    install(rules)


def _beside_landlock() -> Rules:
    """What namespaces would stop, and Landlock does not, or only in its later versions."""
    rules: Rules = {numbers: [_REFUSE] for numbers in _SHARED.values()}
    rules |= {numbers: [fail(0)] for numbers in _FILE_METADATA.values()}
    rules |= {_CONNECT: [fail(errno.ECONNREFUSED)], _PRLIMIT: _allow_only(0, [0])}
    rules[_FCNTL] = _refuse_only(1, list(_FCNTLS.values()))
    rules[_IOCTL] = _refuse_only(1, list(_IOCTLS.values()))
    # Before Linux 6.2, Landlock lets O_TRUNC empty a file that is not opened for writing.
    mask = os.O_TRUNC | os.O_ACCMODE
    for numbers, flags in ((_OPEN, 1), (_OPENAT, 2)):
        rules[numbers] = _refuse_only(flags, [os.O_TRUNC, mask], mask=mask)
    rules[_OPENAT2] = [fail(errno.ENOSYS)]  # Its flags cannot be read here.
    return rules


def install(rules: Rules) -> None:
    audit, column = ARCHITECTURES[linux.MACHINE]
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, audit), _REFUSE]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32), _REFUSE]
    for numbers, body in rules.items():
        if numbers[column]:
            program += [(_IF_EQUAL, 0, len(body), numbers[column]), *body]
    program.append(_ALLOW)
    code = b"".join(struct.pack("HBBI", *instruction) for instruction in program)
    linux.prctl(linux.PR_SET_SECCOMP, 2, ctypes.byref(_Program(len(program), code)))


def fail(code: int) -> Instruction:
    return (_RETURN, 0, 0, _ERRNO | code)


def _allow_only(argument: int, values: Sequence[int], mask: int = _ALL_BITS) -> list[Instruction]:
    return [*_skip_one_if(argument, values, mask), _REFUSE, _ALLOW]


def _refuse_only(argument: int, values: Sequence[int], mask: int = _ALL_BITS) -> list[Instruction]:
    return [*_skip_one_if(argument, values, mask), _ALLOW, _REFUSE]


def _skip_one_if(argument: int, values: Sequence[int], mask: int) -> list[Instruction]:
    """Jumps over the next instruction if the argument's bits in `mask` are one of `values`."""
    tests = [(_IF_EQUAL, len(values) - i, 0, value & mask) for i, value in enumerate(values)]
    return [(_LOAD, 0, 0, _ARGUMENTS[argument]), (_AND, 0, 0, mask), *tests]
