//! NCCL as a peer to be timed, if this host has a release that lets ranks share a card.

use std::ffi::c_void;

use libloading::Library;
use rankwire::{
    Comm, Error, Result,
    cuda::cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut},
};

const LEAST_VERSION: i32 = 23_000;
const FLOAT: i32 = 7;
const SUM: i32 = 0;

#[repr(C)]
struct UniqueId([u8; 128]);

type AllReduce = unsafe extern "C" fn(u64, u64, usize, i32, i32, usize, *mut c_void) -> i32;

pub struct Nccl {
    communicator: usize,
    allreduce: AllReduce,
}

fn check(call: &str, status: i32) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::other(format!("{call} gave {status}"))) }
}

impl Nccl {
    /// Every rank calls it, with its context bound.
    pub async fn join(world: &Comm) -> Result<Self> {
        let (mut version, mut id, mut communicator) = (0, UniqueId([0; 128]), 0);
        // SAFETY: these are the signatures in `nccl.h`, and the library is never unloaded.
        unsafe {
            let library =
                &*Box::leak(Box::new(Library::new("libnccl.so.2").map_err(Error::other)?));
            let get_version = library
                .get::<unsafe extern "C" fn(&mut i32) -> i32>(b"ncclGetVersion")
                .map_err(Error::other)?;
            let get_id = library
                .get::<unsafe extern "C" fn(&mut UniqueId) -> i32>(b"ncclGetUniqueId")
                .map_err(Error::other)?;
            let init = library
                .get::<unsafe extern "C" fn(&mut usize, i32, UniqueId, i32) -> i32>(
                    b"ncclCommInitRank",
                )
                .map_err(Error::other)?;
            check("ncclGetVersion", get_version(&mut version))?;
            if version < LEAST_VERSION {
                return Err(Error::other(format!(
                    "its version is {version}, and ranks can share a card from 2.30 on"
                )));
            }
            if world.rank() == 0 {
                check("ncclGetUniqueId", get_id(&mut id))?;
            }
            world.broadcast(&mut id.0, 0).await?;
            check(
                "ncclCommInitRank",
                init(&mut communicator, world.size() as i32, id, world.rank() as i32),
            )?;
            Ok(Self {
                communicator,
                allreduce: *library.get(b"ncclAllReduce").map_err(Error::other)?,
            })
        }
    }

    pub fn allreduce(&self, slice: &mut CudaSlice<f32>, stream: &CudaStream) -> Result<()> {
        let (len, (address, _use)) = (slice.len(), slice.device_ptr_mut(stream));
        // SAFETY: the slice holds that many floats, and is freed in the order of the stream.
        check("ncclAllReduce", unsafe {
            (self.allreduce)(
                address,
                address,
                len,
                FLOAT,
                SUM,
                self.communicator,
                stream.cu_stream().cast(),
            )
        })
    }
}
