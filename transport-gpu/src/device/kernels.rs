//! Loading and launching the kernels. Their sources are in `kernels/`.

use std::{
    collections::{HashMap, hash_map::Entry},
    ffi::{CString, c_void},
    io, ptr,
};

use cudarc::driver::{result, sys};
use parking_lot::Mutex;
use rankwire_transport_api::device::Fold;

use super::Device;
use crate::{driver::failed, stream::Stream, waiting::offload};

const THREADS: usize = 256;
const BLOCKS_PER_MULTIPROCESSOR: usize = 8;
const BYTES_PER_LOAD: usize = 16;

pub(crate) const MOST_SOURCES: usize = 8;

/// The kernels of one element type.
struct Modules {
    element: &'static str,
    element_size: usize,
    partial_size: usize,
    folds: &'static str,
    resident: &'static str,
}

macro_rules! modules {
    ($($name:literal => $size:literal, $partial:literal;)*) => {
        [$(Modules {
            element: $name,
            element_size: $size,
            partial_size: $partial,
            folds: include_str!(concat!("../../kernels/ptx/", $name, ".ptx")),
            resident: include_str!(concat!("../../kernels/ptx/resident/", $name, ".ptx")),
        }),*]
    };
}

static MODULES: [Modules; 14] = modules! {
    "i8" => 1, 1; "i16" => 2, 2; "i32" => 4, 4; "i64" => 8, 8; "i128" => 16, 16;
    "u8" => 1, 1; "u16" => 2, 2; "u32" => 4, 4; "u64" => 8, 8; "u128" => 16, 16;
    "f16" => 2, 4; "bf16" => 2, 4; "f32" => 4, 4; "f64" => 8, 8;
};

/// CUDA has no 32-bit hosts.
const ALIASES: [(&str, &str); 2] = [("isize", "i64"), ("usize", "u64")];

fn modules_of(element: &str) -> io::Result<&'static Modules> {
    let element =
        ALIASES.iter().find(|(alias, _)| *alias == element).map_or(element, |(_, name)| name);
    MODULES
        .iter()
        .find(|it| it.element == element)
        .ok_or_else(|| io::Error::other(format!("there are no kernels for {element}")))
}

/// A kernel's handle. Its module is never unloaded.
#[derive(Clone, Copy)]
pub(crate) struct Function(usize);

/// One operator on one element type.
#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    pub can_overflow: bool,
    function: Function,
    modules: &'static Modules,
}

#[derive(Default)]
pub(crate) struct Kernels {
    ready: Mutex<HashMap<(&'static str, &'static str), Kernel>>,
    /// By their texts. Held while the driver compiles, so that `ready` never is.
    modules: Mutex<HashMap<&'static str, usize>>,
}

impl Kernels {
    pub async fn get(
        &'static self,
        device: &'static Device,
        operator: &'static str,
        element: &'static str,
    ) -> io::Result<Kernel> {
        let ready = self.ready.lock().get(&(operator, element)).copied();
        match ready {
            Some(kernel) => Ok(kernel),
            None => {
                offload(move || device.bind().and_then(|()| self.load(operator, element))).await
            }
        }
    }

    fn load(&self, operator: &'static str, element: &'static str) -> io::Result<Kernel> {
        let modules = modules_of(element)?;
        let can_overflow = matches!(operator, "Sum" | "Prod") && element.starts_with(['i', 'u']);
        let name = format!("fold_{}", operator.trim_start_matches("Bit").to_lowercase());
        let function = self.function(modules.folds, &name)?;
        let kernel = Kernel { can_overflow, function, modules };
        self.ready.lock().insert((operator, element), kernel);
        Ok(kernel)
    }

    /// It may block. The context is bound.
    pub fn packing(&self) -> io::Result<Function> {
        self.function(include_str!("../../kernels/ptx/packing.ptx"), "pack")
    }

    /// The resident kernel of every element type. It may block. The context is bound.
    pub fn resident(&self) -> io::Result<HashMap<&'static str, Function>> {
        let load = |name| Ok((name, self.function(modules_of(name)?.resident, "resident")?));
        let elements = MODULES.iter().map(|it| it.element);
        elements.chain(ALIASES.map(|(alias, _)| alias)).map(load).collect()
    }

    fn function(&self, ptx: &'static str, name: &str) -> io::Result<Function> {
        let mut modules = self.modules.lock();
        if let Entry::Vacant(entry) = modules.entry(ptx) {
            let ptx = CString::new(ptx)?;
            // SAFETY: the text ends with a zero.
            let loaded = unsafe { result::module::load_data(ptx.as_ptr().cast()) };
            let module = loaded.map_err(failed("cuModuleLoadData")).map_err(|error| {
                io::Error::other(format!(
                    "{error}. The kernels need compute capability 7.0, and a driver for CUDA 12.0"
                ))
            })?;
            entry.insert(module.expose_provenance());
        }
        let module = ptr::with_exposed_provenance_mut(modules[ptx]);
        // SAFETY: the module is loaded.
        let function = unsafe { result::module::get_function(module, CString::new(name)?) };
        Ok(Function(function.map_err(failed("cuModuleGetFunction"))?.expose_provenance()))
    }
}

impl Kernel {
    /// The device's context must be bound.
    ///
    /// # Safety
    /// The ranges stay allocated until the stream has finished.
    pub unsafe fn launch(
        self,
        device: &Device,
        stream: &mut Stream,
        fold: Fold<'_>,
        mut overflow: u64,
    ) -> io::Result<()> {
        let Modules { element_size, partial_size, .. } = *self.modules;
        let len = |is_partial| fold.count * if is_partial { partial_size } else { element_size };
        assert!(fold.out.len() == len(!fold.finishes));
        let mut sources = [0u64; MOST_SOURCES];
        for (index, source) in fold.sources.iter().enumerate() {
            assert_eq!(source.len(), len(index == 0 && fold.resumes > 0));
            sources[index] = source.address();
        }
        let (mut out, mut source_count, mut count) =
            (fold.out.address(), fold.sources.len() as u32, fold.count as u64);
        let mut flags = u32::from(fold.resumes > 0) | u32::from(!fold.finishes) << 1;
        let mut ranks = fold.resumes.max(1) as u32;

        let mut parameters = [
            ptr::from_mut(&mut out).cast(),
            ptr::from_mut(&mut sources).cast(),
            ptr::from_mut(&mut source_count).cast(),
            ptr::from_mut(&mut count).cast(),
            ptr::from_mut(&mut flags).cast(),
            ptr::from_mut(&mut ranks).cast(),
            ptr::from_mut(&mut overflow).cast(),
        ];
        let per_thread = (BYTES_PER_LOAD / element_size).max(1);
        // SAFETY: these are the kernel's parameters, and it touches only the ranges checked above.
        unsafe {
            self.function.launch(
                device,
                stream.for_work(),
                [fold.count, per_thread],
                &mut parameters,
            )
        }
    }
}

impl Function {
    /// Launches a kernel that strides over `count` elements, of which a thread takes so many at once.
    ///
    /// # Safety
    /// The device's context is bound, and all that the kernel does with these parameters is sound.
    pub unsafe fn launch(
        self,
        device: &Device,
        stream: sys::CUstream,
        [count, per_thread]: [usize; 2],
        parameters: &mut [*mut c_void],
    ) -> io::Result<()> {
        let most_blocks = BLOCKS_PER_MULTIPROCESSOR * device.multiprocessors as usize;
        let threads = count.clamp(1, THREADS);
        let blocks = count.div_ceil(per_thread * threads).min(most_blocks).max(1);
        // SAFETY: the caller vouches for it.
        unsafe { self.launch_grid(stream, [blocks, threads], parameters) }
    }

    /// # Safety
    /// As for [`launch`](Self::launch).
    pub unsafe fn launch_grid(
        self,
        stream: sys::CUstream,
        [blocks, threads]: [usize; 2],
        parameters: &mut [*mut c_void],
    ) -> io::Result<()> {
        let function = ptr::with_exposed_provenance_mut(self.0);
        let (grid, block) = ((blocks as u32, 1, 1), (threads as u32, 1, 1));
        // SAFETY: the caller vouches for it.
        unsafe { result::launch_kernel(function, grid, block, 0, stream, parameters) }
            .map_err(failed("cuLaunchKernel"))
    }
}
