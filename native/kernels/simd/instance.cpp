// Compiled once for each instruction set, with the flags and macros that native/build.py gives it.
#include "kernels/simd/attention.h"
#include "kernels/simd/product.h"

#define SPECTUNE_QUOTED(name) #name
#define SPECTUNE_NAME(name) SPECTUNE_QUOTED(name)

namespace spectune {

extern const Isa SPECTUNE_ISA;
const Isa SPECTUNE_ISA = {
    SPECTUNE_NAME(SPECTUNE_ISA),
    {
        product_kernel<Q8_0>,
        product_kernel<Q4_0_or_Q5_0<4>>,
        product_kernel<Q4_0_or_Q5_0<5>>,
        product_kernel<Q4_K_or_Q5_K<4>>,
        product_kernel<Q4_K_or_Q5_K<5>>,
        product_kernel<Q6_K>,
    },
    attention_kernel,
};

}  // namespace spectune
