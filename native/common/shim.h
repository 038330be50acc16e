// What every shim to llama.cpp's common library shares. runtime/backends/llama/common.py loads
// them.
#pragma once

#include <exception>
#include <string>

#define SPECTUNE_EXPORT extern "C" __attribute__((visibility("default")))

namespace spectune {

// Why this thread's last guarded call failed.
std::string& last_error();

// No exception may cross into Python: one that is thrown gives `failure` instead.
template <typename Result, typename Work>
Result guarded(Result failure, Work work) noexcept {
    try {
        return work();
    } catch (const std::exception& error) {
        last_error() = error.what();
    } catch (...) {
        last_error() = "llama.cpp gave no reason";
    }
    return failure;
}

}  // namespace spectune
