//! How a test gets at the shared library, which Cargo builds beside the test's own binary.

use std::{
    env,
    ffi::{CStr, CString, c_void},
    fs, io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    sync::{LazyLock, Mutex},
};

use crate::Counters;

const NAMES: [&str; 2] = ["libcuda.so", "libcuda.so.1"];

fn built_library() -> PathBuf {
    let program = env::current_exe().expect("the program has a path");
    let name = "librankwire_cuda_standin.so";
    (program.ancestors().skip(1).take(2))
        .flat_map(|folder| [folder.join("deps").join(name), folder.join(name)])
        .find(|path| path.exists())
        .unwrap_or_else(|| panic!("{name} is not beside {}: run it by Cargo", program.display()))
}

/// Makes the driver's files in a folder of this name. Other processes may be using them.
fn publish(name: &str, write: impl Fn(&Path) -> io::Result<()>) -> PathBuf {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _guard = ONE_AT_A_TIME.lock();
    let folder = built_library().with_file_name("cuda-standin").join(name);
    let scratch = folder.join(std::process::id().to_string());
    let replace = |name: &str, write: &dyn Fn(&Path) -> io::Result<()>| {
        let _ = fs::remove_file(&scratch);
        write(&scratch)?;
        fs::rename(&scratch, folder.join(name))
    };
    fs::create_dir_all(&folder)
        .and_then(|()| replace(NAMES[0], &write))
        .and_then(|()| replace(NAMES[1], &|path| std::os::unix::fs::symlink(NAMES[0], path)))
        .unwrap_or_else(|error| panic!("cannot write to {}: {error}", folder.display()));
    folder
}

/// A folder to put on a child's `LD_LIBRARY_PATH`. It holds `libcuda.so` and `libcuda.so.1`.
pub fn library_folder() -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        publish("whole", |path| std::os::unix::fs::symlink(built_library(), path))
    });
    FOLDER.clone()
}

/// Like [`library_folder`], but `dlsym` finds neither `symbol` nor its `_v2` form.
///
/// # Panics
///
/// If the stand-in has no such symbol.
pub fn library_folder_without(symbol: &str) -> PathBuf {
    let mut image = fs::read(built_library()).expect("the library is readable");
    let endings = [format!("{symbol}\0"), format!("{symbol}_v2\0")];
    let starts: Vec<usize> = (0..image.len())
        .filter(|&at| image[at] == b'c')
        .filter(|&at| endings.iter().any(|name| image[at..].starts_with(name.as_bytes())))
        .collect();
    assert!(!starts.is_empty(), "the stand-in has no symbol {symbol}");
    for start in starts {
        image[start] = b'_';
    }
    publish(&format!("without-{symbol}"), |path| fs::write(path, &image))
}

/// Makes the stand-in this process's `libcuda.so`, which is the first name that cudarc tries. Call
/// it before anything else loads a driver.
pub fn load() {
    let path =
        CString::new(built_library().into_os_string().into_vec()).expect("a path has no NUL");
    assert!(!open(&path, 0).is_null(), "cannot load {path:?}");
}

/// This process's counters, or `None` if it has not loaded the stand-in.
pub fn counters() -> Option<Counters> {
    let library = open(c"libcuda.so", libc::RTLD_NOLOAD);
    if library.is_null() {
        return None;
    }
    // SAFETY: the library is open and stays so. If it has the symbol, then that is the function in
    // `counters.rs`.
    let read = unsafe {
        let symbol = libc::dlsym(library, c"rankwire_standin_counters".as_ptr());
        std::mem::transmute::<*mut c_void, Option<extern "C" fn(&mut Counters)>>(symbol)
    }?;
    let mut counters = Counters::default();
    read(&mut counters);
    Some(counters)
}

fn open(name: &CStr, flags: i32) -> *mut c_void {
    // SAFETY: the stand-in does nothing when it is loaded, and no other library is loaded here.
    unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | flags) }
}
