//! Chunks flow from the first rank to the last, and each rank adds its part.

use rankwire_transport_api::span::Span;

use crate::{Collective, Outcome, Reduction, reduction::Side, scratch::Scratch, split};

impl Collective {
    pub(crate) async fn scan_chain(
        &mut self,
        bytes: &mut [u8],
        reduction: Reduction<'_>,
        inclusive: bool,
    ) -> Outcome {
        let (rank, size) = self.place();
        let (element, partial) = (self.element_size, reduction.partial_size());
        let pace = self.plan.pace(partial, 1, 1);
        self.call.set_max_in_flight(pace.window);
        let mut partials = Scratch::new(pace.chunk);
        for run in split::chunks(0..bytes.len(), pace.chunk / partial * element) {
            let (chunk, through) =
                (&mut bytes[run.clone()], &mut partials[..reduction.widened(run.len())]);
            reduction.widen(through, Span::from(&*chunk));
            if rank > 0 {
                let len = through.len();
                let add = |offset: usize, before: Span<'_>| {
                    let end = offset + before.len();
                    reduction.absorb((&mut through[offset..end], 1), (before, rank), Side::Left);
                    if !inclusive {
                        let elements = offset / partial * element..end / partial * element;
                        reduction.finish(&mut chunk[elements], Some(before), rank);
                    }
                };
                self.call.visit(rank - 1, len, partial, add).await?;
            }
            if rank + 1 < size {
                self.call.send(rank + 1, through).await?;
            }
            if inclusive {
                reduction.finish(chunk, Some(Span::from(&*through)), rank + 1);
            } else if rank == 0 {
                reduction.identity(chunk);
            }
        }
        Ok(())
    }
}
