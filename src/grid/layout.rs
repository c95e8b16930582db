//! The shape of a grid, and the numbering of its ranks.

#[derive(Clone, Copy, Debug)]
pub(super) struct Layout<const D: usize> {
    pub dims: [usize; D],
    pub periodic: [bool; D],
}

impl<const D: usize> Layout<D> {
    pub fn coords_of(&self, mut rank: usize) -> [usize; D] {
        let mut coords = [0; D];
        for axis in (0..D).rev() {
            (coords[axis], rank) = (rank % self.dims[axis], rank / self.dims[axis]);
        }
        coords
    }

    pub fn rank_at(&self, coords: [usize; D]) -> usize {
        coords.into_iter().zip(self.dims).fold(0, |rank, (place, ranks)| rank * ranks + place)
    }
}

/// Fills the zeros in `dims` so that their product is `size`.
pub(super) fn choose<const D: usize>(
    mut dims: [usize; D],
    size: usize,
) -> Result<[usize; D], String> {
    if D == 0 {
        return Err("a grid needs at least one axis".into());
    }
    let free = dims.iter().filter(|&&ranks| ranks == 0).count();
    let fixed = dims
        .iter()
        .filter(|&&ranks| ranks != 0)
        .fold(1usize, |product, &ranks| product.saturating_mul(ranks));
    let factors = size.is_multiple_of(fixed).then(|| balanced(size / fixed, free, size)).flatten();
    let mut factors = factors.ok_or_else(|| {
        let relation = if free == 0 { "be" } else { "divide" };
        format!("the numbers given in dims {dims:?} multiply to {fixed}, which must {relation} {size}, the group's size")
    })?;
    for ranks in dims.iter_mut().filter(|ranks| **ranks == 0) {
        *ranks = factors.pop().unwrap_or(1);
    }
    Ok(dims)
}

/// `count` ascending factors of `product`, none above `most`, with the greatest as small as can be.
fn balanced(product: usize, count: usize, most: usize) -> Option<Vec<usize>> {
    if count == 0 {
        return (product == 1).then(Vec::new);
    }
    (1..=most.min(product)).filter(|&factor| product.is_multiple_of(factor)).find_map(|factor| {
        let mut factors = balanced(product / factor, count - 1, factor)?;
        factors.push(factor);
        Some(factors)
    })
}

#[cfg(test)]
mod tests {
    use super::choose;

    #[test]
    fn free_axes_are_balanced_and_descend() {
        assert_eq!(choose([0, 0], 6), Ok([3, 2]));
        assert_eq!(choose([0, 0], 7), Ok([7, 1]));
        assert_eq!(choose([0, 0], 72), Ok([9, 8]));
        assert_eq!(choose([0, 3, 0], 6), Ok([2, 3, 1]));
        assert_eq!(choose([0, 0, 0], 16), Ok([4, 2, 2]));
        assert_eq!(choose([0, 0, 0], 1), Ok([1, 1, 1]));
        assert!(choose([0, 3, 0], 7).unwrap_err().contains("must divide 7"));
        assert!(choose([2, 2], 8).unwrap_err().contains("must be 8"));
    }
}
