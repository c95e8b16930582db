//! The hardware threads, and what they share.

use std::{io, ptr};

use rankwire_base::os::{cores, succeeded};
use windows_sys::Win32::System::{SystemInformation::*, Threading::GetActiveProcessorGroupCount};

use crate::os::Cpu;

/// Those that this process may use.
pub fn usable_cpus() -> io::Result<Vec<Cpu>> {
    let (mut len, size) = (0, size_of::<SYSTEM_LOGICAL_PROCESSOR_INFORMATION>());
    // SAFETY: the first query only tells the length, and the second keeps within it.
    let relations = unsafe {
        if GetActiveProcessorGroupCount() > 1 {
            return Err(io::Error::new(
                io::ErrorKind::Unsupported,
                "Windows binds a process only within one group of 64 hardware threads",
            ));
        }
        GetLogicalProcessorInformation(ptr::null_mut(), &mut len);
        let mut relations =
            vec![SYSTEM_LOGICAL_PROCESSOR_INFORMATION::default(); len as usize / size];
        succeeded(GetLogicalProcessorInformation(relations.as_mut_ptr(), &mut len))
            .map(|()| relations)?
    };
    let describe = |number: usize| {
        let first = |kind, level| {
            let mut own = relations
                .iter()
                .filter(|it| it.ProcessorMask >> number & 1 == 1 && it.Relationship == kind);
            let found = own.find(|it| {
                // SAFETY: any bits are valid for that field.
                let cache = unsafe { it.Anonymous.Cache };
                level == 0 || (cache.Level == level && cache.Type != CacheInstruction)
            });
            found.map(|it| it.ProcessorMask.trailing_zeros() as usize)
        };
        let [l1, l2, l3] = [1, 2, 3].map(|level| first(RelationCache, level));
        let [node, socket] =
            [RelationNumaNode, RelationProcessorPackage].map(|kind| first(kind, 0).or(Some(0)));
        [
            Some(number),
            first(RelationProcessorCore, 0).or(Some(number)),
            l1,
            l2,
            l3,
            l3.or(l2).or(l1),
            node,
            socket,
        ]
    };
    Ok(cores().allowed.into_iter().map(|number| describe(number.into())).collect())
}
