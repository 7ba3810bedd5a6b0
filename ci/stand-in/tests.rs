//! The stand-in's own tests: each makes a mistake on purpose, and shows that it does not get away.
//! They are part of the `gpu` tests of `rowire-kernels`, and do nothing on a real driver.

use rowire_kernels::DType;
use rowire_kernels::cuda::{DeviceMemory, DeviceRows, Gpu, Span};

use crate::support::{Counter, Machine, StandIn};

const LEN: usize = 4096;

/// Runs `body` if this is the stand-in.
fn on_stand_in(body: impl FnOnce(&Machine, StandIn)) {
    let machine = Machine::take();
    if let Some(stand_in) = machine.stand_in() {
        body(&machine, stand_in);
    }
}

/// Asserts that `mistake`, made with device 0 and some memory of it, meets `verdict`.
fn assert_caught(verdict: &str, mistake: impl FnOnce(&Machine, &Gpu, Span)) {
    on_stand_in(|machine, stand_in| {
        stand_in.catches(verdict, || {
            let gpu = machine.gpu(0);
            let memory = gpu.alloc(LEN).unwrap();
            mistake(machine, &gpu, memory.span());
            gpu.synchronize().unwrap();
        });
    });
}

/// Memory that will hold ones once the stream has passed.
fn ones(gpu: &Gpu) -> DeviceMemory {
    let memory = gpu.alloc(LEN).unwrap();
    // SAFETY: pageable bytes are read at once, and dropping the memory waits for the stream.
    unsafe { gpu.upload(memory.span(), &[1; LEN]) }.unwrap();
    memory
}

#[test]
#[ignore = "needs the stand-in"]
fn a_missing_sync_reads_stale_bytes() {
    on_stand_in(|machine, _| {
        let gpu = machine.gpu(0);
        let (memory, mut slot) = (ones(&gpu), gpu.alloc_host(LEN).unwrap());
        let event = gpu.event().unwrap();
        // SAFETY: the stand-in writes the slot only during a call.
        unsafe { gpu.download(&mut slot, memory.span()) }.unwrap();
        gpu.record(&event).unwrap();
        assert!(!event.is_done().unwrap());
        assert_eq!(*slot, [0; LEN]);
        assert!((0..10).any(|_| event.is_done().unwrap()), "polling makes progress");
        assert_eq!(*slot, [1; LEN]);
    });
}

#[test]
#[ignore = "needs the stand-in"]
fn a_missing_wait_for_another_stream_reads_poison() {
    on_stand_in(|machine, _| {
        let (gpu, side) = (machine.gpu(0), machine.gpu(0));
        let (memory, mut bytes) = (ones(&side), [0; LEN]);
        // SAFETY: on the stand-in, the race has a defined loser.
        unsafe { gpu.download(&mut bytes, memory.span()) }.unwrap();
        assert_eq!(bytes, [StandIn::POISON; LEN]);
    });
}

#[test]
#[ignore = "needs the stand-in"]
fn a_missing_flush_after_a_nics_write_is_caught() {
    assert_caught("with no flush", |machine, gpu, span| {
        gpu.sync_copies(&gpu.allocation_at(span.address).unwrap().unwrap()).unwrap();
        machine.stand_in().unwrap().nic_write(span.address, &[1; LEN]);
        // SAFETY: the stand-in ends the process first.
        unsafe { gpu.download(&mut [0; LEN], span) }.unwrap();
    });
}

#[test]
#[ignore = "needs the stand-in"]
fn a_nic_on_memory_without_sync_memops_is_caught() {
    assert_caught("without SYNC_MEMOPS", |machine, _, span| {
        machine.stand_in().unwrap().nic_write(span.address, &[1; LEN]);
    });
}

#[test]
#[ignore = "needs the stand-in"]
fn early_reuse_of_a_pinned_slot_is_caught() {
    assert_caught("reused before its upload had run", |_, gpu, span| {
        let mut slot = gpu.alloc_host(LEN).unwrap();
        // SAFETY: none, which the stand-in must notice.
        unsafe { gpu.upload(span, &slot) }.unwrap();
        slot[LEN - 1] = 1;
    });
}

#[test]
#[ignore = "needs the stand-in"]
fn a_slot_may_pass_from_a_download_to_an_upload_without_the_host() {
    on_stand_in(|machine, _| {
        let gpu = machine.gpu(0);
        let (from, to) = (ones(&gpu), gpu.alloc(LEN).unwrap());
        let mut slot = gpu.alloc_host(LEN).unwrap();
        // SAFETY: the stream orders the two, and everything outlives the wait.
        unsafe {
            gpu.download(&mut slot, from.span()).unwrap();
            gpu.upload(to.span(), &slot).unwrap();
        }
        gpu.synchronize().unwrap();
    });
}

#[test]
#[ignore = "needs the stand-in"]
fn a_kernel_on_a_pointer_of_the_wrong_device_is_caught() {
    assert_caught("uses memory of device 0 as if it were of device 1", |machine, _, span| {
        // SAFETY: none, which the stand-in must notice.
        unsafe { machine.gpu(1).divide(DType::F32, span, 2) }.unwrap();
    });
}

#[test]
#[ignore = "needs the stand-in"]
fn a_copy_to_a_pointer_of_the_wrong_device_is_caught() {
    assert_caught("uses memory of device 0 as if it were of device 2", |machine, _, span| {
        // SAFETY: none, which the stand-in must notice.
        unsafe { machine.gpu(2).upload(span, &[0; LEN]) }.unwrap();
    });
}

#[test]
#[ignore = "needs the stand-in"]
fn a_kernel_on_pageable_memory_is_caught() {
    assert_caught("uses pageable memory", |_, gpu, span| {
        let host = vec![0u8; LEN];
        let term = Span { address: host.as_ptr().addr() as u64, len: LEN };
        // SAFETY: none, which the stand-in must notice.
        unsafe { gpu.sum(DType::U8, span, &[term], false) }.unwrap();
    });
}

#[test]
#[ignore = "needs the stand-in"]
fn a_host_read_of_device_memory_is_caught() {
    assert_caught("the host touched device memory", |_, gpu, span| {
        // SAFETY: none, which the stand-in must notice, even after the device has used the memory.
        unsafe {
            gpu.divide(DType::F32, span, 2).unwrap();
            gpu.synchronize().unwrap();
            std::ptr::with_exposed_provenance::<u8>(span.address as usize).read_volatile();
        }
    });
}

#[test]
#[ignore = "needs the stand-in"]
fn a_row_beyond_its_table_is_caught() {
    assert_caught("a kernel went out of bounds", |_, gpu, table| {
        let memory = gpu.alloc(16).unwrap();
        let (id, row) = (memory.span().slice(0..8), memory.span().slice(8..16));
        let from = DeviceRows { ids: Some(id), stride: 8, start: 0, width: 8 };
        // SAFETY: none, which the stand-in must notice.
        unsafe {
            gpu.upload(id, &(LEN / 8).to_ne_bytes()).unwrap();
            gpu.copy(DType::U8, row, DeviceRows::span(0..8), table, from).unwrap();
        }
    });
}

#[test]
#[ignore = "needs the stand-in"]
fn freeing_memory_that_another_stream_still_needs_is_caught() {
    assert_caught("which was freed", |machine, gpu, span| {
        let other = machine.gpu(1);
        let source = ones(&other);
        // SAFETY: none, which the stand-in must notice.
        unsafe { gpu.copy_from(span, &other, source.span()) }.unwrap();
    });
}

#[test]
#[ignore = "needs the stand-in"]
fn the_planned_allocation_fails_and_no_other() {
    on_stand_in(|machine, stand_in| {
        let gpu = machine.gpu(3);
        stand_in.fail_allocation(2);
        let failures = [(); 3].map(|()| gpu.alloc(LEN).err().map(|error| error.is_out_of_memory()));
        assert_eq!(failures, [None, Some(true), None]);
    });
}

#[test]
#[ignore = "needs the stand-in"]
fn counters_tell_what_each_device_did() {
    use Counter::*;
    on_stand_in(|machine, stand_in| {
        let counters = [Allocations, BytesFromHost, BytesToHost, PeerCopies, Launches, DeviceSyncs];
        let read = || [1, 2].map(|device| counters.map(|name| stand_in.count_on(name, device)));
        let (first, second, before) = (machine.gpu(1), machine.gpu(2), read());
        let (from, to) = (ones(&first), second.alloc(LEN).unwrap());
        first.synchronize().unwrap();
        // SAFETY: the download waits for the stream.
        unsafe {
            second.copy_from(to.span(), &first, from.span()).unwrap();
            second.divide(DType::F32, to.span(), 2).unwrap();
            second.download(&mut [0; 8], to.span().slice(0..8)).unwrap();
        }
        drop(to);
        let after = read();
        let change =
            |device: usize| std::array::from_fn(|at| after[device][at] - before[device][at]);
        assert_eq!([change(0), change(1)], [[1, LEN as u64, 0, 0, 0, 0], [1, 0, 8, 1, 1, 1]]);
    });
}
