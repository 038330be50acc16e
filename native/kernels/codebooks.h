// ggml's codebooks, with each weight as the rank of its value among those that the book holds.
#pragma once

#include <cstdint>

namespace spectune {

struct Codebooks {
    uint32_t margin_before[3] = {};  // A lookup may read an entry's neighbours.
    // An entry has four weights, one to a byte.
    uint32_t iq3_s[512];
    uint32_t iq3_xxs[256];
    // An entry has eight: four in its bytes' low nibbles, and the next four in the high ones.
    uint32_t iq2_s[1024];
    uint32_t iq2_xs[512];
    uint32_t iq2_xxs[256];
    uint32_t iq1[2048];
    uint32_t margin_after[3] = {};

    Codebooks();
};

extern const Codebooks codebooks;

}  // namespace spectune
