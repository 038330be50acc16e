// The buffer type that holds weights in panels.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <future>
#include <thread>

#include "ggml-cpu.h"
#include "ggml/ops.h"

namespace spectune {
namespace {

constexpr size_t bytes_a_thread = 512 << 10;
constexpr size_t most_threads = 8;

// Calls `body(matrix, its panels, row, offset from the first row)` for each row in a range. Threads
// share a large one, and with it the page faults, which are much of the time that loading takes.
template <class Body>
void for_each_row(const ggml_tensor* tensor, size_t offset, size_t size, Body body) {
    const Matrix matrix = matrix_of(tensor).value();
    const size_t row_bytes = matrix.row_bytes(), rows = size / row_bytes;
    GGML_ASSERT(offset % row_bytes == 0 && size % row_bytes == 0);
    static const size_t cores =
        std::clamp<size_t>(std::thread::hardware_concurrency(), 1, most_threads);
    const size_t shares = std::clamp<size_t>(size / bytes_a_thread, 1, cores);
    const auto run_share = [&](size_t share) {
        for (size_t at = rows * share / shares; at < rows * (share + 1) / shares; ++at) {
            const int64_t row = offset / row_bytes + at;
            uint8_t* panels = row_at(tensor, 0) + row / matrix.rows * matrix.bytes();
            body(matrix, panels, row % matrix.rows, at * row_bytes);
        }
    };
    std::vector<std::future<void>> others;
    for (size_t share = 1; share < shares; ++share) others.push_back(std::async(run_share, share));
    run_share(0);
    for (auto& other : others) other.get();
}

void set_tensor(ggml_backend_buffer_t, ggml_tensor* tensor, const void* data, size_t offset,
                size_t size) {
    for_each_row(tensor, offset, size, [=](auto& matrix, uint8_t* packed, int64_t row, size_t at) {
        matrix.pack_row(row, static_cast<const uint8_t*>(data) + at, packed);
    });
}

void get_tensor(ggml_backend_buffer_t, const ggml_tensor* tensor, void* data, size_t offset,
                size_t size) {
    for_each_row(tensor, offset, size, [=](auto& matrix, uint8_t* packed, int64_t row, size_t at) {
        matrix.unpack_row(row, packed, static_cast<uint8_t*>(data) + at);
    });
}

// Every pass reads all of the weights, and with small pages it misses the TLB every 4 KiB.
void ask_for_huge_pages([[maybe_unused]] ggml_backend_buffer_t buffer) {
#ifdef MADV_HUGEPAGE
    const auto start = reinterpret_cast<uintptr_t>(ggml_backend_buffer_get_base(buffer));
    const uintptr_t into_page = start % sysconf(_SC_PAGESIZE);
    madvise(reinterpret_cast<void*>(start - into_page), into_page + buffer->size, MADV_HUGEPAGE);
#endif
}

ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_t buffer =
        ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
    if (!buffer) return nullptr;
    ask_for_huge_pages(buffer);
    if (locking.is_on && size && mlock(ggml_backend_buffer_get_base(buffer), size)) {
        locking.refused_bytes += size;
    }
    buffer->buft = type;
    // Whatever is left out here falls back on set_tensor and get_tensor.
    const ggml_backend_buffer_i plain = buffer->iface;
    buffer->iface = {};
    buffer->iface.free_buffer = plain.free_buffer;
    buffer->iface.get_base = plain.get_base;
    buffer->iface.clear = plain.clear;
    buffer->iface.set_tensor = set_tensor;
    buffer->iface.get_tensor = get_tensor;
    return buffer;
}

size_t get_alloc_size(ggml_backend_buffer_type_t, const ggml_tensor* tensor) {
    const auto matrix = matrix_of(tensor);
    return matrix ? matrix->bytes() * tensor->ne[2] * tensor->ne[3] : ggml_nbytes(tensor);
}

class Extra : public ggml::cpu::extra_buffer_type {
    // The loader asks this of a weight that has no memory yet, to decide where to put it.
    bool supports_op(ggml_backend_dev_t, const ggml_tensor* op) override {
        return packed_weight_op(op) && (selected_isa || op->src[0]->data);
    }

    ggml::cpu::tensor_traits* get_tensor_traits(const ggml_tensor* op) override {
        if (auto* traits = packed_weight_op(op)) return traits;
        if (!selected_isa) return nullptr;
        return op->op == GGML_OP_FLASH_ATTN_EXT ? attention_op(op) : float_weight_op(op);
    }
};

}  // namespace

std::optional<Matrix> matrix_of(const ggml_tensor* tensor) {
    constexpr ggml_type types[type_count] = {GGML_TYPE_Q8_0, GGML_TYPE_Q4_0, GGML_TYPE_Q5_0,
                                             GGML_TYPE_Q4_K, GGML_TYPE_Q5_K, GGML_TYPE_Q6_K};
    for (int type = 0; type < type_count; ++type) {
        if (tensor->type == types[type]) return Matrix{Type(type), tensor->ne[1], tensor->ne[0]};
    }
    return std::nullopt;
}

ggml_backend_buffer_type_t buffer_type() {
    static ggml_backend_buffer_type type = [] {
        ggml_backend_buffer_type made = {};
        made.iface.get_name = [](ggml_backend_buffer_type_t) { return "CPU_SPECTUNE"; };
        made.iface.get_alignment = [](ggml_backend_buffer_type_t) -> size_t { return 64; };
        made.iface.alloc_buffer = alloc_buffer;
        made.iface.get_alloc_size = get_alloc_size;
        made.device = ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0);
        made.context = static_cast<ggml::cpu::extra_buffer_type*>(new Extra);
        return made;
    }();
    return &type;
}

}  // namespace spectune
