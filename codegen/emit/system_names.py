"""Names that a module's files would take from the system, once their folder is on the -I or -L path."""

# ISO C's headers, and those that glibc's, musl's, Bionic's and libstdc++'s include unasked. No program can avoid them.
STANDARD_HEADERS = frozenset(
    """
    assert complex ctype errno fenv float inttypes iso646 limits locale math setjmp signal stdalign stdarg stdatomic
    stdbit stdbool stdckdint stddef stdint stdio stdlib stdnoreturn string tgmath threads time uchar wchar wctype
    alloca elf endian features libintl malloc paths pthread sched semaphore strings syscall syslimits unistd xlocale
    """.split()  # noqa: SIM905
)

# The other headers of POSIX and a few as common, and the libraries that compilers and modules link.
OTHER_SYSTEM_NAMES = frozenset(
    """
    aio cpio dirent dlfcn fcntl fmtmsg fnmatch ftw glob grp iconv langinfo libgen monetary mqueue ndbm netdb nl_types
    poll pwd regex search spawn syslog tar termios ulimit utime utmpx wordexp
    cpuid cuda cuda_runtime err error getopt immintrin arm_neon memory omp
    atomic c cudart cudart_static dl gcc gcc_eh gcc_s gomp m rt
    """.split()  # noqa: SIM905
)
