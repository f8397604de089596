"""Made-up machines: `uname -m`, and the lines of /proc/cpuinfo that matter."""


def _x86(name, family, model, flags):
    core = f"cpu family\t: {family}\nmodel\t\t: {model}\nmodel name\t: {name}\nflags\t\t: fpu sse sse2 {flags}\n\n"
    return "x86_64", 2 * core


def _arm(machine, *cores):
    lines = [f"Features\t: {flags}\nCPU implementer\t: {maker}\nCPU part\t: {part}\n\n" for maker, part, flags in cores]
    return machine, "".join(lines)


_AVX2 = "avx avx2 fma bmi1 bmi2 f16c abm movbe"
_AVX512 = f"{_AVX2} avx512f avx512dq avx512bw avx512vl"
_BF16 = f"{_AVX512} avx512_vnni avx512_bf16"

CPUINFO = {
    "old x86": _x86("Intel(R) Xeon(R) CPU   E5-2670 0", 6, 45, "avx"),
    "zen 2": _x86("AMD EPYC", 23, 49, _AVX2),
    "skylake": _x86("Intel(R) Xeon(R) Processor", 6, 85, _AVX512),
    "ice lake": _x86("Intel(R) Xeon(R) Processor", 6, 106, f"{_AVX512} avx512_vnni"),
    "alder lake": _x86("12th Gen Intel(R) Core(TM) i7-12700", 6, 151, f"{_AVX2} avx_vnni"),
    "zen 4": _x86("AMD EPYC", 25, 17, _BF16),
    "sapphire rapids": _x86("Intel(R) Xeon(R) Processor", 6, 143, f"{_BF16} avx_vnni amx_bf16 amx_tile amx_int8"),
    "a72": _arm("aarch64", ("0x41", "0xd08", "fp asimd crc32")),
    "a55 and a76": _arm("aarch64", ("0x41", "0xd0b", "fp asimd asimddp"), ("0x41", "0xd05", "fp asimd asimddp")),
    "unlike cores": _arm("aarch64", ("0x41", "0xd05", "fp asimd asimddp"), ("0x53", "0x002", "fp asimd")),
    "neoverse v1": _arm("aarch64", ("0x41", "0xd40", "fp asimd asimdhp asimddp sve i8mm bf16")),
    "a7": _arm("armv7l", ("0x41", "0xc07", "half thumb vfp neon vfpv4")),
}
