#include "common/shim.h"

std::string& spectune::last_error() {
    thread_local std::string reason;
    return reason;
}

SPECTUNE_EXPORT const char* spectune_built_for() { return SPECTUNE_BUILT_FOR; }

SPECTUNE_EXPORT const char* spectune_last_error() { return spectune::last_error().c_str(); }
