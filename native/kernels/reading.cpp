#include "kernels/reading.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace spectune {
namespace {

constexpr Reading usual_reading = {most_streams, false, 256};
constexpr Reading zen_5_reading = {2, true, 2048};

bool is_zen_5() {
#if defined(__x86_64__)
    constexpr unsigned zen_5_family = 0x1a;
    unsigned a = 0, b = 0, c = 0, d = 0;
    if (!__builtin_cpu_is("amd") || !__get_cpuid(1, &a, &b, &c, &d)) return false;
    const unsigned base_family = a >> 8 & 0xf;
    const unsigned extended_family = a >> 20 & 0xff;
    return base_family + extended_family == zen_5_family;
#else
    return false;
#endif
}

}  // namespace

const Reading& best_reading() {
    static const Reading reading = is_zen_5() ? zen_5_reading : usual_reading;
    return reading;
}

}  // namespace spectune
