// The buffer type that holds weights in panels.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <future>
#include <thread>

#include "ggml-cpu.h"
#include "ggml/ops.h"

namespace spectune {
namespace {

constexpr size_t bytes_a_thread = 512 << 10;
constexpr size_t most_threads = 8;

// All of a tensor's rows are one matrix, even if they are a stack.
Matrix matrix_of(const ggml_tensor* tensor) {
    return {type_of(tensor), ggml_nrows(tensor), tensor->ne[0]};
}

// Calls `body(first row, rows, offset from the range's start)` for the rows in a range. Threads
// share a large one, and with it the page faults, which are much of the time that loading takes.
template <class Body>
void share_rows(const Matrix& matrix, size_t offset, size_t size, Body body) {
    const size_t row_bytes = matrix.row_bytes();
    GGML_ASSERT(offset % row_bytes == 0 && size % row_bytes == 0);
    static const size_t cores =
        std::clamp<size_t>(std::thread::hardware_concurrency(), 1, most_threads);
    const size_t shares = std::clamp<size_t>(size / bytes_a_thread, 1, cores);
    const size_t rows = size / row_bytes;
    const size_t rows_a_share = round_up(divide_up(rows, shares), panel_rows);
    const auto run_share = [&](size_t first) {
        body(offset / row_bytes + first, std::min(rows_a_share, rows - first), first * row_bytes);
    };
    std::vector<std::future<void>> others;
    for (size_t first = rows_a_share; first < rows; first += rows_a_share) {
        others.push_back(std::async(run_share, first));
    }
    run_share(0);
    for (auto& other : others) other.get();
}

void set_tensor(ggml_backend_buffer_t, ggml_tensor* tensor, const void* data, size_t offset,
                size_t size) {
    const Matrix matrix = matrix_of(tensor);
    share_rows(matrix, offset, size, [&](int64_t row, int64_t count, size_t at) {
        matrix.pack(row, count, static_cast<const uint8_t*>(data) + at, row_at(tensor, 0));
    });
}

void get_tensor(ggml_backend_buffer_t, const ggml_tensor* tensor, void* data, size_t offset,
                size_t size) {
    const Matrix matrix = matrix_of(tensor);
    share_rows(matrix, offset, size, [&](int64_t row, int64_t count, size_t at) {
        matrix.unpack(row, count, row_at(tensor, 0), static_cast<uint8_t*>(data) + at);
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
    return type_of(tensor) ? matrix_of(tensor).bytes() : ggml_nbytes(tensor);
}

// Whether the weights of this operation belong here. F32 stays where it is, and is read there.
bool wants_weights(const ggml_tensor* op) {
    const ggml_tensor* weights = op->src[0];
    if (!selected_isa || !type_of(weights) || weights->type == GGML_TYPE_F32) return false;
    if (op->op == GGML_OP_GET_ROWS) return is_vocabulary(weights);
    return op->op == GGML_OP_MUL_MAT || op->op == GGML_OP_MUL_MAT_ID;
}

class Extra : public ggml::cpu::extra_buffer_type {
    // The loader asks this of a weight that has no memory yet, to decide where to put it.
    bool supports_op(ggml_backend_dev_t, const ggml_tensor* op) override {
        const ggml_tensor* weights = op->src[0];
        for (const ggml_tensor* source : op->src) {
            if (!source || !source->buffer || source->buffer->buft != buffer_type()) continue;
            const bool is_placed = source->buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
            if (!is_placed) return source == weights && wants_weights(op);
            if (source != weights && is_packed(source)) return false;
        }
        return !is_packed(weights) || weight_op(op);
    }

    ggml::cpu::tensor_traits* get_tensor_traits(const ggml_tensor* op) override {
        if (op->op == GGML_OP_FLASH_ATTN_EXT) return selected_isa ? attention_op(op) : nullptr;
        if (auto* traits = weight_op(op)) return traits;
        return delta_net_op(op);
    }
};

}  // namespace

const Type* type_of(const ggml_tensor* tensor) {
    static const auto by_number = [] {
        std::array<const Type*, GGML_TYPE_COUNT> found = {};
        for (int number = 0; number < GGML_TYPE_COUNT; ++number) {
            if (const char* name = ggml_type_name(ggml_type(number))) {
                found[number] = type_named(name);
            }
        }
        return found;
    }();
    return by_number[tensor->type];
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
