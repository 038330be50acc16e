// Arm's NEON with the dot product extension. See vector.h.
#pragma once

#include <arm_neon.h>

namespace spectune {
namespace {

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

inline Floats load_halves(const void* at) { return vcvt_f32_f16(load<float16x4_t>(at)); }

inline Words load_shorts(const void* at) { return vmovl_u16(load<uint16x4_t>(at)); }

inline Words load_bytes(const void* at) {
    return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(at)))));
}

inline Words look_up(const uint8_t* table, Words indices) {
    return (Words)vqtbl1q_u8(load<uint8x16_t>(table), (uint8x16_t)indices);
}

inline Words gather(const uint32_t* table, Words indices) {
    return Words{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

inline void store_totals(const Floats (&of)[4], float* totals) {
    store(totals, vpaddq_f32(vpaddq_f32(of[0], of[1]), vpaddq_f32(of[2], of[3])));
}

inline int32_t largest(Ints of) { return vmaxvq_s32(of); }

inline void store_bytes(void* at, Ints ints) {
    const int16x4_t shorts = vmovn_s32(ints);
    store(at, vget_lane_s32((int32x2_t)vmovn_s16(vcombine_s16(shorts, shorts)), 0));
}

inline Ints dot(Ints sum, Words weights, Words activations) {
    return vdotq_s32(sum, (int8x16_t)weights, (int8x16_t)activations);
}

}  // namespace
}  // namespace spectune
