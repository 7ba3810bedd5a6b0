// Device memory, which faults unless queued work is using it, and page-locked host memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stand_in {

using Address = uintptr_t;

// The owner of page-locked memory. Other owners are devices.
constexpr int HOST = -1;

// Every byte of new memory, and of a failed collective's result.
constexpr char POISON = '\xa5';

struct Allocation {
    Address start;
    size_t len;
    int owner;
    // How often queued work may have written to it.
    uint64_t writes = 0;
};

// Gives 0 if the owner is full. No address is given twice, so a stale one stays invalid.
Address allocate(int owner, size_t len);

// Fails unless `start` is that of an allocation of the host, or of a device, as `host` says.
bool release(Address start, bool host);

// Whether `address` is in the range that allocations come from.
bool is_ours(Address address);

// The live allocation that holds `address`, or null.
Allocation* find(Address address);

// The allocation of `owner` that holds all `len` bytes. Otherwise `user` commits a violation.
Allocation& expect(const char* user, int owner, Address address, size_t len);

// Makes some of `owner`'s memory reachable for as long as it lives. All that overlap end together.
class Access {
  public:
    Access(const char* user, int owner, Address address, size_t len);
    Access(const Access&) = delete;
    ~Access();

    char* data() const { return reinterpret_cast<char*>(address); }

  private:
    int owner;
    Address address;
    size_t len;
};

}  // namespace stand_in
