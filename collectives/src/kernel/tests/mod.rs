//! Every kernel of every instruction set that this CPU has, against a scalar reference.

mod array;
mod reference;

use fastrand::Rng;

use self::array::{Array, random_values};
use self::reference::{from_float, is_float, partial_type, to_float};
use super::{ElementType, Kernel, Operator, table};

/// Around each number of lanes in a block, and past two tiles.
const COUNTS: [usize; 14] = [0, 1, 2, 7, 8, 9, 17, 31, 32, 33, 65, 127, 128, 1061];

#[derive(Clone, Copy)]
struct Case {
    instruction_set: &'static str,
    operator: Operator,
    element: ElementType,
    kernel: &'static Kernel,
}

fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (instruction_set, lookup) in table::available() {
        for &operator in Operator::ALL {
            for &element in ElementType::ALL {
                let kernel = lookup(operator, element);
                cases.extend(kernel.map(|kernel| Case {
                    instruction_set,
                    operator,
                    element,
                    kernel,
                }));
            }
        }
    }
    assert_eq!(cases.len(), table::available().count() * (12 * 9 + 4 * 5));
    cases
}

impl Case {
    #[track_caller]
    fn expect(self, out: &Array, expected: impl Fn(usize) -> u128) {
        let Self { instruction_set, operator, element, .. } = self;
        let values = out.values();
        for (index, &actual) in values.iter().enumerate() {
            let (expected, count) = (expected(index), values.len());
            assert!(
                actual == expected,
                "{instruction_set} {operator:?} {element:?}, {index} of {count}: \
                 {actual:#x} is not {expected:#x}"
            );
        }
    }

    fn check_widen(self, rng: &mut Rng, values: &[u128], in_place: bool) {
        let mut source = Array::new(rng, self.element, values);
        let mut separate = Array::blank(rng, partial_type(self.element), values.len());
        let elements = source.pointer();
        let out = if in_place { &mut source } else { &mut separate };
        // SAFETY: both arrays hold `values.len()` values of their type.
        unsafe { self.kernel.widen(out.pointer(), elements, values.len()) };
        self.expect(out, |index| reference::widen(self.element, values[index]));
    }

    fn check_finish(self, rng: &mut Rng, values: &[u128], ranks: usize, in_place: bool) {
        let mut source = Array::new(rng, partial_type(self.element), values);
        let mut separate = Array::blank(rng, self.element, values.len());
        let partials = source.pointer();
        let out = if in_place { &mut source } else { &mut separate };
        // SAFETY: both arrays hold `values.len()` values of their type.
        unsafe { self.kernel.finish(out.pointer(), partials, values.len(), ranks) };
        self.expect(out, |index| {
            reference::finish(self.operator, self.element, values[index], ranks)
        });
    }

    /// Writes over the source `target`, or to a separate array if that is `ranks`.
    fn check_fold(self, rng: &mut Rng, count: usize, ranks: usize, target: usize) {
        let Self { operator, element, kernel, .. } = self;
        let values: Vec<_> = (0..=ranks).map(|_| random_values(rng, element, count)).collect();
        let mut arrays: Vec<_> = values.iter().map(|row| Array::new(rng, element, row)).collect();
        let sources: Vec<_> = arrays.iter_mut().map(|array| array.pointer().cast_const()).collect();
        // SAFETY: every array holds `count` elements.
        unsafe { kernel.fold(arrays[target].pointer(), &sources[..ranks], count) };
        self.expect(&arrays[target], |index| {
            let partials = values[..ranks].iter().map(|row| reference::widen(element, row[index]));
            let add = |(a, held), (b, _)| {
                (reference::combine(operator, element, [a, b], [held, 1]), held + 1)
            };
            let (total, _) = partials.map(|partial| (partial, 1)).reduce(add).unwrap();
            reference::finish(operator, element, total, ranks)
        });
        for untouched in (0..=ranks).filter(|&rank| rank != target) {
            assert_eq!(arrays[untouched].values(), values[untouched]);
        }
    }
}

#[test]
fn builtin_kernels_exist_for_the_documented_pairs() {
    for (index, operator) in Operator::ALL.iter().copied().enumerate() {
        assert_eq!((operator as usize, operator.name()), (index, &*format!("{operator:?}")));
        for (index, element) in ElementType::ALL.iter().copied().enumerate() {
            assert_eq!(element as usize, index);
            assert_eq!(element.name(), format!("{element:?}").to_lowercase());
            let partial = partial_type(element);
            let (exists, averages) = match operator {
                Operator::Avg => (is_float(element), true),
                Operator::Sum | Operator::Prod | Operator::Min | Operator::Max => (true, false),
                _ => (!is_float(element), false),
            };
            let facts = Kernel::builtin(operator, element)
                .map(|kernel| (kernel.element_size, kernel.partial_size, kernel.needs_finish()));
            let expected = (element.size(), partial.size(), averages || partial != element);
            assert_eq!(facts, exists.then_some(expected), "{operator:?} {element:?}");
        }
    }
}

#[test]
fn combine_matches_the_reference_however_it_is_aliased() {
    let rng = &mut Rng::with_seed(1);
    for case @ Case { operator, element, kernel, .. } in cases() {
        let partial = partial_type(element);
        for count in COUNTS {
            for [out, left, right] in [[2, 0, 1], [0, 0, 1], [1, 0, 1], [0, 0, 0]] {
                let values = [(); 3].map(|()| random_values(rng, partial, count));
                let mut arrays = values.each_ref().map(|row| Array::new(rng, partial, row));
                let pointers = arrays.each_mut().map(Array::pointer);
                let ranks = [rng.usize(1..20), rng.usize(1..20)];
                // SAFETY: every array holds `count` partial results.
                unsafe {
                    kernel.combine(pointers[out], pointers[left], pointers[right], count, ranks)
                };
                case.expect(&arrays[out], |index| {
                    reference::combine(
                        operator,
                        element,
                        [values[left][index], values[right][index]],
                        ranks,
                    )
                });
            }
        }
    }
}

#[test]
fn widen_and_finish_match_the_reference() {
    let rng = &mut Rng::with_seed(2);
    for case in cases() {
        let partial = partial_type(case.element);
        for count in COUNTS {
            let elements = random_values(rng, case.element, count);
            let partials = random_values(rng, partial, count);
            for in_place in [false, partial == case.element] {
                case.check_widen(rng, &elements, in_place);
                case.check_finish(rng, &partials, 3, in_place);
            }
        }
    }
}

#[test]
fn fold_matches_the_reference_into_any_source() {
    let rng = &mut Rng::with_seed(3);
    for case in cases() {
        for count in COUNTS {
            for ranks in [1, 2, 3, 6] {
                for target in 0..=ranks {
                    case.check_fold(rng, count, ranks, target);
                }
            }
        }
    }
}

#[test]
fn every_half_converts_exactly_and_rounds_to_nearest_even() {
    let rng = &mut Rng::with_seed(4);
    let halves: Vec<u128> = (0..1 << 16).collect();
    for case @ Case { operator, element, .. } in cases() {
        if operator != Operator::Sum || partial_type(element) == element {
            continue;
        }
        case.check_widen(rng, &halves, false);
        let mut partials = Vec::new();
        for &half in &halves[2..] {
            let [before, previous, value] = [2, 1, 0].map(|back| to_float(element, half - back));
            // The tie below infinity lies as far out as if the exponent went on.
            let step = if value.is_infinite() { previous - before } else { value - previous };
            let tie = from_float(ElementType::F32, previous + step / 2.0);
            partials.extend([tie.saturating_sub(1), tie, tie + 1]);
        }
        let tie_with_zero = from_float(ElementType::F32, to_float(element, 1) / 2.0);
        partials.extend([tie_with_zero - 1, tie_with_zero, tie_with_zero + 1]);
        partials.extend(halves.iter().map(|&half| reference::widen(element, half)));
        case.check_finish(rng, &partials, 1, false);
    }
}

#[test]
fn identity_leaves_every_value_as_it_is() {
    let rng = &mut Rng::with_seed(5);
    for case @ Case { operator, element, kernel, .. } in cases() {
        let mut identity = Array::blank(rng, element, 99);
        kernel.identity(identity.bytes_mut());
        if matches!(operator, Operator::Sum | Operator::WrappingSum | Operator::Avg) {
            case.expect(&identity, |_| 0);
            continue;
        }
        for (identity, value) in identity.values().into_iter().zip(random_values(rng, element, 99))
        {
            let [left, right] = [identity, value].map(|bits| reference::widen(element, bits));
            let result = reference::combine(operator, element, [left, right], [1, 1]);
            let partial = partial_type(element);
            let is_nan = is_float(element) && to_float(partial, right).is_nan();
            let expected = if is_nan { from_float(partial, f64::NAN) } else { right };
            assert_eq!(result, expected, "{operator:?} {element:?}");
        }
    }
}

#[test]
fn one_overflow_is_seen_wherever_it_is_and_nothing_else_is_taken_for_one() {
    let rng = &mut Rng::with_seed(6);
    for Case { operator, element, kernel, instruction_set } in cases() {
        let is_checked = matches!(operator, Operator::Sum | Operator::Prod) && !is_float(element);
        assert_eq!(kernel.can_overflow, is_checked);
        let mut seen = [0; 2];
        for _ in 0..if is_checked { 400 } else { 10 } {
            // Numbers of any magnitude and either sign, so that about half of the products fit.
            let operands = [(); 2].map(|()| {
                let magnitude = random_values(rng, element, 1)[0]
                    >> rng.choice([0, 0, 1, element.size() * 4, element.size() * 6]).unwrap();
                (if rng.bool() { magnitude } else { magnitude.wrapping_neg() })
                    & reference::mask(element)
            });
            let (count, sources) = (rng.usize(1..300), rng.usize(2..4));
            let at = rng.usize(..count);
            let mut arrays: Vec<_> = (0..sources)
                .map(|source| {
                    let mut values = vec![u128::from(operator == Operator::Prod); count];
                    values[at] = operands.get(source).copied().unwrap_or(values[at]);
                    Array::new(rng, element, &values)
                })
                .collect();
            let pointers: Vec<_> = arrays.iter_mut().map(|it| it.pointer().cast_const()).collect();
            // SAFETY: every array holds `count` elements.
            let reported = unsafe { kernel.fold(arrays[0].pointer(), &pointers, count) };
            let expected = reference::overflows(operator, element, operands[0], operands[1]);
            assert_eq!(
                reported, expected,
                "{instruction_set} {operator:?} {element:?} {operands:x?}"
            );
            seen[usize::from(expected)] += 1;
        }
        assert!(!is_checked || seen[0] > 0 && seen[1] > 0, "{operator:?} {element:?}: {seen:?}");
    }
}

#[test]
fn an_operator_applies_to_the_types_for_which_it_has_a_kernel() {
    for (operator, element) in Operator::ALL
        .iter()
        .copied()
        .flat_map(|it| ElementType::ALL.iter().map(move |&of| (it, of)))
    {
        assert_eq!(operator.applies_to(element), Kernel::builtin(operator, element).is_some());
    }
}
