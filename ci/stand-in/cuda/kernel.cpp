#include "kernel.h"

#include <map>

#include "dialect.h"
#include "machine.h"

static auto& kernels = stand_in::immortal<std::map<std::string, stand_in::Kernel>>();

static bool enlist(stand_in::Kernel kernel) { return kernels.emplace(kernel.name, kernel).second; }

#define KERNEL(name, Job, body)       \
    static const bool name##_listed = \
        enlist({#name, sizeof(Job), [](const void* job) { body(*static_cast<const Job*>(job)); }});

#include "kernels.cu"

const stand_in::Kernel* stand_in::find_kernel(const std::string& name) {
    const auto found = kernels.find(name);
    return found == kernels.end() ? nullptr : &found->second;
}
