// Streams that are as slow as CUDA allows: work runs only when something must wait for it.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>

namespace stand_in {

struct Stream {
    explicit Stream(int device) : device(device) {}

    const int device;
    std::deque<std::function<void()>> queue;
    // How much work has left the queue.
    uint64_t passed = 0;
};

// A place in a stream. Work only ever waits for what was queued before it, so there are no cycles.
class Point {
  public:
    // A point that counts as passed.
    Point() = default;

    // The present end of `stream`.
    explicit Point(const std::shared_ptr<Stream>& stream)
        : stream(stream), position(stream->passed + stream->queue.size()) {}

    bool is_passed() const { return !stream || stream->passed >= position; }

    // Runs the work before this point, and what that waits for, but nothing else.
    void reach() const {
        while (!is_passed()) {
            stream->queue.front()();
            stream->queue.pop_front();
            stream->passed++;
        }
    }

  private:
    std::shared_ptr<Stream> stream;
    uint64_t position = 0;
};

// The stream that `handle` means to a thread on `device`. Null unless it is one of that device.
std::shared_ptr<Stream> find_stream(CUstream handle, int device);

// The same for the current device, but a refusal in place of null.
std::shared_ptr<Stream> current_stream(CUstream handle);

}  // namespace stand_in
