"""A system call filter: no network, no reaching into other processes, no leaving the group."""

import ctypes
import errno
import socket
import struct

from kbench.sandbox import linux

# The audit code of each architecture, and its column in the tables below.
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
# Landlock does not guard a file's mode, owner, times or attributes. 0: no such call there.
_FILE_METADATA = {
    "chmod": (90, 0), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452),
    "chown": (92, 0), "fchown": (93, 55), "lchown": (94, 0), "fchownat": (260, 54),
    "utime": (132, 0), "utimes": (235, 0), "futimesat": (261, 0), "utimensat": (280, 88),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7), "setxattrat": (463, 463),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16),
    "removexattrat": (466, 466),
}  # fmt: skip
_TRUNCATE = (76, 45)
_SOCKET, _SOCKETPAIR, _CONNECT = (41, 198), (53, 199), (42, 203)
_CLONE, _CLONE3, _PRLIMIT = (56, 220), (435, 435), (302, 261)
_NEW_USER_NAMESPACE, _X32 = 1 << 28, 1 << 30

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x45, 0x06
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24

Instruction = tuple[int, int, int, int]  # Operation, jump if true, jump if false, operand.


class _Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("code", ctypes.c_char_p))


def restrict(*, own_namespaces: bool) -> None:
    audit, column = ARCHITECTURES[linux.MACHINE]
    allow, refuse = (_RETURN, 0, 0, _ALLOW), _fail(errno.EPERM)
    # The CUDA driver needs local sockets. Datagram ones could send to a path without connecting.
    local_only = [
        (_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_EQUAL, 0, 4, socket.AF_UNIX),
        (_LOAD, 0, 0, _SECOND_ARGUMENT), (_AND, 0, 0, 0xF),
        (_IF_EQUAL, 2, 0, socket.SOCK_STREAM), (_IF_EQUAL, 1, 0, socket.SOCK_SEQPACKET),
        refuse, allow,
    ]  # fmt: skip
    no_user_namespace = [
        (_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_ANY_BIT, 0, 1, _NEW_USER_NAMESPACE), refuse, allow,
    ]  # fmt: skip
    own_process_only = [(_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_EQUAL, 1, 0, 0), refuse, allow]

    rules = {numbers: [refuse] for numbers in _REFUSED.values()}
    rules |= {numbers: [_fail(0)] for numbers in _IGNORED.values()}
    rules |= {_SOCKET: local_only, _SOCKETPAIR: local_only, _CLONE: no_user_namespace}
    rules[_CLONE3] = [_fail(errno.ENOSYS)]  # Its flags cannot be read here; libc then uses clone.
    if not own_namespaces:
        rules |= {_CONNECT: [_fail(errno.ECONNREFUSED)], _PRLIMIT: own_process_only}
        rules |= {numbers: [_fail(0)] for numbers in _FILE_METADATA.values() if numbers[column]}
        rules[_TRUNCATE] = [refuse]

    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, audit), refuse]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32), refuse]
    for numbers, body in rules.items():
        program += [(_IF_EQUAL, 0, len(body), numbers[column]), *body]
    program.append(allow)
    code = b"".join(struct.pack("HBBI", *instruction) for instruction in program)
    linux.prctl(linux.PR_SET_SECCOMP, 2, ctypes.byref(_Program(len(program), code)))


def _fail(code: int) -> Instruction:
    return (_RETURN, 0, 0, _ERRNO | code)
