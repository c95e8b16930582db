//! Which tensors travel together.

/// From this size on, the progress thread takes a started call up at once.
const BUCKET_BYTES: usize = 2 << 20;

/// Packs `tensors`, each an index, a kind and its bytes, into buckets of one kind.
///
/// A large tensor stays alone, so that it needs no copy. Buckets come in the order in which they fill.
pub fn buckets<K: PartialEq>(
    tensors: impl IntoIterator<Item = (usize, K, usize)>,
) -> Vec<Vec<usize>> {
    let (mut full, mut open) = (Vec::new(), Vec::<(Vec<usize>, K, usize)>::new());
    for (index, kind, bytes) in tensors {
        if bytes >= BUCKET_BYTES {
            full.push(vec![index]);
            continue;
        }
        let place = open.iter().position(|bucket| bucket.1 == kind).unwrap_or_else(|| {
            open.push((Vec::new(), kind, 0));
            open.len() - 1
        });
        open[place].0.push(index);
        open[place].2 += bytes;
        if open[place].2 >= BUCKET_BYTES {
            full.push(open.remove(place).0);
        }
    }
    full.extend(open.into_iter().map(|bucket| bucket.0));
    full
}

#[test]
fn large_tensors_stay_alone_and_kinds_apart() {
    let half = BUCKET_BYTES / 2;
    let tensors = [('a', half), ('a', BUCKET_BYTES), ('b', 1), ('a', half), ('a', 0), ('b', 1)];
    let numbered =
        tensors.into_iter().enumerate().map(|(index, (kind, bytes))| (index, kind, bytes));
    assert_eq!(buckets(numbered), [vec![1], vec![0, 3], vec![2, 5], vec![4]]);
}
