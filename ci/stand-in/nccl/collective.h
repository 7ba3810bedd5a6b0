// What a collective does to memory.
#pragma once

#include <vector>

#include "../cuda/memory.h"

namespace stand_in {

enum class Kind { Reduce, ReduceScatter, Broadcast, AllGather };

// The name of NCCL's function.
const char* name_of(Kind kind);

// The bytes of an `ncclDataType_t`; 0 if it is none.
size_t size_of(int type);

// What all ranks must agree on.
struct Operation {
    Kind kind;
    size_t count;
    int type, root;

    bool operator==(const Operation&) const = default;
};

// What one rank brings.
struct Buffers {
    int device;
    Address send, receive;
};

struct Collective {
    Operation operation;
    std::vector<Buffers> ranks;

    // Commits a violation unless every buffer is its device's, and any overlap is an in-place form.
    void check() const;

    // Writes the results, or poison if the collective has `failed`.
    void perform(bool failed) const;

  private:
    size_t part_len() const { return operation.count * size_of(operation.type); }
    size_t send_len(int rank) const;
    size_t receive_len(int rank) const;
};

}  // namespace stand_in
