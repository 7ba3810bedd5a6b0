// Streams and events.

#include <pthread.h>

#include <vector>

#include "api.h"
#include "stream.h"

using namespace stand_in;

namespace {

// An event that is polled says this often that it is not ready, and then its work runs.
constexpr int POLLS = 3;

struct Event {
    int device;
    Point point = {};
    int polls = 0;
};

auto& streams = immortal<Handles<CUstream, std::shared_ptr<Stream>>>();
auto& events = immortal<Handles<CUevent, Event>>();
// By device and thread. A legacy stream is every thread's, and so has none.
auto& default_streams = immortal<std::map<std::pair<int, pthread_t>, std::shared_ptr<Stream>>>();
auto& all_streams = immortal<std::vector<std::weak_ptr<Stream>>>();

std::shared_ptr<Stream> new_stream(int device) {
    std::erase_if(all_streams, [](const auto& stream) { return stream.expired(); });
    const auto stream = std::make_shared<Stream>(device);
    all_streams.push_back(stream);
    return stream;
}

bool is_legacy(CUstream handle) { return !handle || handle == CU_STREAM_LEGACY; }

}  // namespace

std::shared_ptr<Stream> stand_in::find_stream(CUstream handle, int device) {
    if (is_legacy(handle) || handle == CU_STREAM_PER_THREAD) {
        auto& stream = default_streams[{device, is_legacy(handle) ? pthread_t{} : pthread_self()}];
        return stream ? stream : stream = new_stream(device);
    }
    const auto* const stream = streams.find(handle);
    return stream && (*stream)->device == device ? *stream : nullptr;
}

std::shared_ptr<Stream> stand_in::current_stream(CUstream handle) {
    const auto stream = find_stream(handle, current_device());
    require(stream != nullptr, CUDA_ERROR_INVALID_HANDLE);
    return stream;
}

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
    return entry([&] {
        if (flags != CU_STREAM_NON_BLOCKING) violation("a stream would block the default stream");
        *handle = streams.add(new_stream(current_device()));
    });
}

CUresult cuStreamDestroy(CUstream handle) {
    return entry([&] {
        Point(streams[handle]).reach();
        streams.remove(handle);
    });
}

CUresult cuStreamSynchronize(CUstream handle) {
    return entry([&] { Point(current_stream(handle)).reach(); });
}

CUresult cuCtxSynchronize() {
    return entry([&] {
        const int device = current_device();
        count("device_syncs", device);
        for (const auto& weak : all_streams) {
            const auto stream = weak.lock();
            if (stream && stream->device == device) Point(stream).reach();
        }
    });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
    return entry([&] {
        require(flags == 0, CUDA_ERROR_INVALID_VALUE);
        current_stream(handle)->queue.push_back([point = events[event].point] { point.reach(); });
    });
}

CUresult cuEventCreate(CUevent* handle, unsigned) {
    return entry([&] {
        *handle = events.add({current_device()});
        count("events", current_device());
    });
}

CUresult cuEventDestroy(CUevent handle) {
    return entry([&] { events.remove(handle); });
}

CUresult cuEventRecord(CUevent handle, CUstream on) {
    return entry([&] {
        const auto stream = current_stream(on);
        Event& event = events[handle];
        require(event.device == stream->device, CUDA_ERROR_INVALID_HANDLE);
        event = {event.device, Point(stream)};
    });
}

CUresult cuEventQuery(CUevent handle) {
    return entry([&] {
        Event& event = events[handle];
        require(event.point.is_passed() || ++event.polls > POLLS, CUDA_ERROR_NOT_READY);
        event.point.reach();
    });
}

CUresult cuEventSynchronize(CUevent handle) {
    return entry([&] { events[handle].point.reach(); });
}
