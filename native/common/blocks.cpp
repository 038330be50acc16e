// A range of one sequence's keys and values. llama.cpp's C interface saves only a whole sequence,
// with its recurrent state and sliding window. runtime/backends/llama/cache/blocks.py calls these.
#include <llama-io.h>
#include <llama-kv-cache-iswa.h>
#include <llama-memory-hybrid-iswa.h>
#include <llama-memory-hybrid.h>

#include <cstring>
#include <stdexcept>
#include <typeinfo>

#include "common/shim.h"

namespace {

// Hands out the bytes of a buffer in order. With no buffer, it only counts them.
struct Cursor {
    uint8_t* data;
    size_t size;
    size_t used = 0;

    uint8_t* take(size_t count) {
        if (data && count > size - used) throw std::runtime_error("the block is too short");
        used += count;
        return data ? data + used - count : nullptr;
    }
};

struct Writer : llama_io_write_i {
    Cursor cursor;

    explicit Writer(Cursor start) : cursor(start) {}

    void write(const void* from, size_t size) override {
        if (uint8_t* to = cursor.take(size)) std::memcpy(to, from, size);
    }

    void write_tensor(ggml_tensor* tensor, size_t offset, size_t size) override {
        if (uint8_t* to = cursor.take(size)) ggml_backend_tensor_get(tensor, to, offset, size);
    }

    size_t n_bytes() override { return cursor.used; }
};

struct Reader : llama_io_read_i {
    Cursor cursor;

    explicit Reader(Cursor start) : cursor(start) {}

    void read(void* to, size_t size) override { std::memcpy(to, cursor.take(size), size); }

    void read_tensor(ggml_tensor* tensor, size_t offset, size_t size) override {
        ggml_backend_tensor_set(tensor, cursor.take(size), offset, size);
    }

    size_t n_bytes() override { return cursor.used; }
};

// A subclass may keep more for each token, so only the class itself will do.
template <class Memory>
Memory* exactly(llama_memory_t memory) {
    return memory && typeid(*memory) == typeid(Memory) ? static_cast<Memory*>(memory) : nullptr;
}

}  // namespace

// The cache of the layers that attend to the whole context, or null if there is no such one.
SPECTUNE_EXPORT llama_memory_t spectune_full_attention(llama_memory_t memory, bool has_window) {
    if (auto* split = exactly<llama_kv_cache_iswa>(memory)) return split->get_base();
    if (auto* hybrid = exactly<llama_memory_hybrid_iswa>(memory)) {
        return hybrid->get_mem_attn()->get_base();
    }
    if (has_window) return nullptr;
    if (auto* hybrid = exactly<llama_memory_hybrid>(memory)) return hybrid->get_mem_attn();
    return exactly<llama_kv_cache>(memory);
}

// Both return the size of the sequence's cells, or 0 if they fail. Null data asks for only that.
SPECTUNE_EXPORT size_t spectune_save_cells(llama_memory_t cache, llama_seq_id sequence,
                                           uint8_t* data, size_t size) {
    return spectune::guarded(size_t{0}, [&] {
        Writer writer({data, size});
        cache->state_write(writer, sequence);
        return writer.n_bytes();
    });
}

SPECTUNE_EXPORT size_t spectune_load_cells(llama_memory_t cache, llama_seq_id sequence,
                                           uint8_t* data, size_t size) {
    return spectune::guarded(size_t{0}, [&] {
        Reader reader({data, size});
        cache->state_read(reader, sequence);
        return reader.n_bytes();
    });
}
