#include "kernels/isa.h"

#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>
#endif

namespace spectune {

extern const Isa avx2, avx_vnni, avx512, avx512_vnni, dotprod;

namespace {

#if defined(__x86_64__)

std::vector<const Isa*> detect() {
    // Older compilers' __builtin_cpu_supports knows neither of these two.
    unsigned a = 0, b = 0, c = 0, d = 0;
    const bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    const bool has_avx_vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 4);
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c) return {};
    const bool has_avx512 = __builtin_cpu_supports("avx512bw");

    std::vector<const Isa*> found;
    if (has_avx512 && __builtin_cpu_supports("avx512vnni")) found.push_back(&avx512_vnni);
    if (has_avx_vnni) found.push_back(&avx_vnni);
    if (has_avx512) found.push_back(&avx512);
    found.push_back(&avx2);
    return found;
}

#else

std::vector<const Isa*> detect() {
#if defined(__APPLE__)
    int has_dotprod = 0;
    size_t size = sizeof has_dotprod;
    sysctlbyname("hw.optional.arm.FEAT_DotProd", &has_dotprod, &size, nullptr, 0);
#else
    const bool has_dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
    if (!has_dotprod) return {};
    return {&dotprod};
}

#endif

}  // namespace

const Isa* const* runnable_isas() {
    static const std::vector<const Isa*> isas = [] {
        auto found = detect();
        found.push_back(nullptr);
        return found;
    }();
    return isas.data();
}

}  // namespace spectune
