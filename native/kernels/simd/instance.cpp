// Compiled once for each instruction set, with the flags and macros that native/build.py gives it.
#include "kernels/simd/attention.h"
#include "kernels/simd/delta_net.h"
#include "kernels/simd/float_product.h"
#include "kernels/simd/formats/codebooks.h"
#include "kernels/simd/formats/linear.h"
#include "kernels/simd/formats/tables.h"
#include "kernels/simd/product.h"

#define SPECTUNE_QUOTED(name) #name
#define SPECTUNE_NAME(name) SPECTUNE_QUOTED(name)

namespace spectune {
namespace {

template <class Source>
constexpr ProductKernel product_kernel() {
    if constexpr (Source::type->is_float()) {
        return {copy_activations<Source>, multiply_floats<Source>};
    } else {
        return {quantize<Source>, multiply<Source>};
    }
}

template <class... Sources>
constexpr Isa isa_with() {
    static_assert(sizeof...(Sources) == type_count);
    Isa isa = {SPECTUNE_NAME(SPECTUNE_ISA), {}, attention_kernel, delta_net_kernel};
    ((isa.products[Sources::type - types] = product_kernel<Sources>()), ...);
    return isa;
}

}  // namespace

extern const Isa SPECTUNE_ISA;
constexpr Isa SPECTUNE_ISA =
    isa_with<Q8_0, Q5_0, Q5_1, Q4_0, Q4_1, Q2_0, Q1_0, Q6_K, Q5_K, Q4_K, Q3_K, Q2_K, TQ2_0, TQ1_0,
             IQ4_NL, IQ4_XS, MXFP4, NVFP4, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_M, IQ1_S,
             F32, F16, BF16, F8_E4M3>();

}  // namespace spectune
