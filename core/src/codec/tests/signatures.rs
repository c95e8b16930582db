use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use super::{Even, Message, Signature, Tree, assert_carried, codec, messages};

fn signature<T: Message>() -> Signature {
    codec::<T>().signature().clone()
}

/// The fingerprint of a type that must be traceable, or its name would make it differ.
fn structure<T: Message>() -> u64 {
    let Signature { fingerprint, description } = signature::<T>();
    assert!(!description.contains("by name"), "{description}");
    fingerprint
}

#[track_caller]
fn assert_distinct(fingerprints: &[u64]) {
    let distinct: HashSet<_> = fingerprints.iter().collect();
    assert_eq!(distinct.len(), fingerprints.len(), "{fingerprints:x?}");
}

#[test]
fn fingerprints_never_change() {
    messages! { struct Point { x: f32, y: f32 } }
    // Computed apart from this code, with FNV-1a in Python.
    assert_eq!(structure::<Point>(), 0x6b2c_42d5_513d_f07f);
    assert_eq!(Signature::of_slice::<f32>().fingerprint, 0x69b0_a5e3_3479_3d30);
}

#[test]
fn container_names_and_sharing_make_no_difference() {
    messages! {
        struct Point { x: f32 }
        struct Line { from: Point, to: Point, tags: HashMap<u8, Vec<String>> }
        struct Start { x: f32 }
        struct End { x: Box<f32> }
        struct Segment { from: Start, to: End, tags: BTreeMap<u8, VecDeque<String>> }
        struct List { next: Option<Box<List>> }
        struct Ping { next: Option<Box<Pong>> }
        struct Pong { next: Option<Box<Ping>> }
    }
    assert_eq!(structure::<Line>(), structure::<Segment>());
    assert_eq!(structure::<List>(), structure::<Ping>());
}

#[test]
fn types_names_and_order_make_a_difference_at_any_depth() {
    messages! {
        struct Xy { x: f32, y: f32 }
        struct Yx { y: f32, x: f32 }
        struct Xz { x: f32, z: f32 }
        enum Ab { A, B }
        enum Ba { B, A }
        enum Ac { A, C }
        enum Abc { A, B, C }
        enum Inner<T> { Again(Box<Outer<T>>), Empty, Last { payload: Option<T> } }
        enum Outer<T> { First(Box<Inner<T>>), Second(Result<u8, Result<u8, Vec<Inner<T>>>>) }
    }
    macro_rules! bare_and_buried {
        ($($type:ty),*) => { [$(structure::<$type>(), structure::<Outer<$type>>()),*] };
    }
    assert_distinct(&bare_and_buried!(f32, i32, (f32, f32), Xy, Yx, Xz, Ab, Ba, Ac, Abc));
    assert_distinct(&[
        structure::<(Result<u8, u8>, Result<u8, f32>)>(),
        structure::<(Result<u8, u8>, Result<u8, i32>)>(),
        structure::<HashMap<u8, f32>>(),
        structure::<HashMap<u8, i32>>(),
        structure::<[u8; 3]>(),
        structure::<[u8; 4]>(),
    ]);
}

#[test]
fn recursion_is_traced_wherever_it_ends() {
    messages! {
        enum Expression { Block(Statement), Both(Statement, Statement), Number(u8) }
        enum Statement { Evaluate(Box<Expression>), Twice(Box<Statement>, Box<Expression>) }
        enum Never {}
    }
    assert_distinct(&[
        structure::<Expression>(),
        structure::<Statement>(),
        structure::<Tree>(),
        structure::<Result<u8, Never>>(),
    ]);
    assert_carried(Statement::Evaluate(Box::new(Expression::Number(3))));
}

#[test]
fn an_untraceable_type_goes_by_its_unqualified_name() {
    mod elsewhere {
        super::messages! {
            #[serde(from = "u8")]
            pub struct Even(u8);
        }

        impl From<u8> for Even {
            fn from(number: u8) -> Self {
                assert!(number.is_multiple_of(2));
                Self(number)
            }
        }
    }
    let here = signature::<Vec<Even>>();
    assert_eq!(here.description, "Vec<Even> (compared by name)");
    assert_eq!(here.fingerprint, signature::<Vec<elsewhere::Even>>().fingerprint);
    assert_ne!(here.fingerprint, signature::<Option<Even>>().fingerprint);
}

#[test]
fn slices_differ_from_each_other_and_from_serde_types() {
    assert_distinct(&[
        Signature::of_slice::<f32>().fingerprint,
        Signature::of_slice::<i32>().fingerprint,
        Signature::of_slice::<[f32; 2]>().fingerprint,
        structure::<f32>(),
        structure::<Vec<f32>>(),
    ]);
    let wrapped = Signature::of_slice::<std::num::Wrapping<u16>>();
    assert_eq!(wrapped.description, "[Wrapping<u16>] (element size 2, alignment 2)");
}

#[test]
fn descriptions_are_readable_and_bounded() {
    messages! {
        enum State { Idle, At([f32; 3]) }
        struct Job { id: u64, state: State, parts: Vec<Job> }
        struct Wide<T> { größe: T, länge: T, höhe: T }
    }
    assert_eq!(signature::<f32>().description, "f32");
    assert_eq!(
        signature::<Job>().description,
        "Job = struct { id: u64, state: enum { Idle, At: [f32; 3] }, parts: Vec<recursive> }"
    );
    let long = signature::<Wide<Wide<Wide<Job>>>>().description;
    assert!(long.len() <= 1000 && long.starts_with("Wide<") && long.ends_with("..."), "{long}");
}
