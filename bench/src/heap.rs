//! A global allocator that counts heap bytes only while a `HeapMeter` exists. The counting
//! allocators in published crates are always enabled, and their shared counter would slow the timed
//! workloads.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed},
};

static IS_COUNTING: AtomicBool = AtomicBool::new(false);
static NET_BYTES: AtomicIsize = AtomicIsize::new(0);

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

struct CountingAllocator;

fn record_size_change(byte_delta: isize) {
    if IS_COUNTING.load(Relaxed) {
        NET_BYTES.fetch_add(byte_delta, Relaxed);
    }
}

// SAFETY: each method forwards its arguments unchanged to `System`.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record_size_change(layout.size().cast_signed());
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        record_size_change(-layout.size().cast_signed());
        unsafe { System.dealloc(pointer, layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        record_size_change(new_size.cast_signed() - layout.size().cast_signed());
        unsafe { System.realloc(pointer, layout, new_size) }
    }
}

/// Enables counting until it is dropped. At most one may exist at a time.
pub(crate) struct HeapMeter(());

impl HeapMeter {
    pub(crate) fn start() -> Self {
        NET_BYTES.store(0, Relaxed);
        IS_COUNTING.store(true, Relaxed);
        Self(())
    }

    /// Returns the bytes allocated minus the bytes freed by the process since `start`.
    pub(crate) fn net_bytes(&self) -> f64 {
        NET_BYTES.load(Relaxed) as f64
    }
}

impl Drop for HeapMeter {
    fn drop(&mut self) {
        IS_COUNTING.store(false, Relaxed);
    }
}
