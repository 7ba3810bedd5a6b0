// Threads as fibers. Each runs until it ends or comes to a barrier, so one that needed a barrier
// and has none reads what its neighbours have not yet written.

#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "dialect.h"
#include "kernel.h"
#include "machine.h"

Index blockIdx, threadIdx;

namespace stand_in {
namespace {

struct Fiber {
    ucontext_t context;
    char stack[64 << 10];
};

Fiber fibers[MOST_THREADS], *running;
ucontext_t scheduler;
const std::function<void()>* thread_body;
auto& unstarted = immortal<std::vector<unsigned>>();
auto& at_barrier = immortal<std::vector<Fiber*>>();
// The seed is fixed, so that a failure repeats.
std::mt19937 chance;

std::vector<unsigned> shuffled(unsigned count) {
    std::vector<unsigned> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, chance);
    return order;
}

// One fiber takes thread after thread, so a kernel without barriers needs no other.
void take_threads() {
    while (!unstarted.empty()) {
        threadIdx.x = unstarted.back();
        unstarted.pop_back();
        (*thread_body)();
    }
}

void resume(Fiber* fiber) {
    running = fiber;
    swapcontext(&scheduler, &fiber->context);
}

void start(Fiber* fiber) {
    getcontext(&fiber->context);
    fiber->context.uc_stack.ss_sp = fiber->stack;
    fiber->context.uc_stack.ss_size = sizeof fiber->stack;
    fiber->context.uc_link = &scheduler;
    makecontext(&fiber->context, take_threads, 0);
    resume(fiber);
}

}  // namespace

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& body) {
    thread_body = &body;
    const std::vector<unsigned> order = shuffled(threads);
    for (const unsigned block : shuffled(blocks)) {
        blockIdx.x = block;
        unstarted = order;
        for (Fiber* fiber = fibers; !unstarted.empty(); fiber++) start(fiber);
        while (!at_barrier.empty()) {
            std::ranges::shuffle(at_barrier, chance);
            for (Fiber* const fiber : std::exchange(at_barrier, {})) resume(fiber);
        }
    }
}

}  // namespace stand_in

void __syncthreads() {
    using namespace stand_in;
    const Index own = threadIdx;
    at_barrier.push_back(running);
    swapcontext(&running->context, &scheduler);
    threadIdx = own;
}
