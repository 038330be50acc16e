// llama.cpp zeroes a whole cache when it makes one, and so takes all of its memory at once. With
// this, the system supplies each page of zeros when it is first used.
#include <ggml-backend-impl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "common/shim.h"

namespace {

constexpr size_t huge_page_bytes = 2 << 20;

ggml_backend_buffer_t (*alloc_plain_buffer)(ggml_backend_buffer_type_t, size_t);

struct Pages {
    uint8_t* start;
    size_t size;
};

Pages whole_pages_within(void* data, size_t size) {
    const size_t page_bytes = sysconf(_SC_PAGESIZE);
    const size_t lead = -reinterpret_cast<uintptr_t>(data) % page_bytes;
    if (size < lead) return {static_cast<uint8_t*>(data), 0};
    return {static_cast<uint8_t*>(data) + lead, (size - lead) / page_bytes * page_bytes};
}

// Returns whether the pages have been given back, and will read as zeros.
bool discard(const Pages& pages) {
#ifdef __linux__
    return madvise(pages.start, pages.size, MADV_DONTNEED) == 0;
#else
    const int flags = MAP_PRIVATE | MAP_ANON | MAP_FIXED;
    return mmap(pages.start, pages.size, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED;
#endif
}

void clear(ggml_backend_buffer_t buffer, uint8_t value) {
    auto* start = static_cast<uint8_t*>(ggml_backend_buffer_get_base(buffer));
    uint8_t* end = start + buffer->size;
    const Pages pages = whole_pages_within(start, buffer->size);
    if (value == 0 && discard(pages)) {
        std::memset(start, 0, pages.start - start);
        start = pages.start + pages.size;
    }
    std::memset(start, value, end - start);
}

// Attention reads a deep cache's cells in no order, and would miss the TLB at each. The start of a
// layer's cache keeps small pages, so that a short text takes little memory.
ggml_status init_tensor(ggml_backend_buffer_t, [[maybe_unused]] ggml_tensor* tensor) {
#ifdef MADV_HUGEPAGE
    const bool is_cache = !tensor->view_src && std::strncmp(tensor->name, "cache_", 6) == 0;
    if (is_cache && ggml_nbytes(tensor) > 2 * huge_page_bytes) {
        auto* deep_part = static_cast<uint8_t*>(tensor->data) + huge_page_bytes / 2;
        const Pages pages = whole_pages_within(deep_part, ggml_nbytes(tensor) - huge_page_bytes);
        madvise(pages.start, pages.size, MADV_HUGEPAGE);
    }
#endif
    return GGML_STATUS_SUCCESS;
}

ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_t buffer = alloc_plain_buffer(type, size);
    if (buffer) {
        buffer->iface.clear = clear;
        buffer->iface.init_tensor = init_tensor;
    }
    return buffer;
}

}  // namespace

// It holds for the buffers in the host's memory that are made from now on.
SPECTUNE_EXPORT void spectune_clear_lazily() {
    if (alloc_plain_buffer) return;
    ggml_backend_buffer_type_i& plain = ggml_backend_cpu_buffer_type()->iface;
    alloc_plain_buffer = plain.alloc_buffer;
    plain.alloc_buffer = alloc_buffer;
}
