//! Layers that are divided among the ranks.

use candle_core::{Result, Tensor, Var};
use candle_nn::{Linear, VarMap};
use rankwire::block_on;
use rankwire_candle::{
    DataParallel,
    tensor_parallel::{
        ColumnParallelLinear, RowParallelLinear, broadcast, gather, shard, sum_gradient,
    },
};

use crate::{
    deviation, job,
    model::{elements, noise},
};

/// Each weight's name and shape, and the dimension along which it is divided.
const WEIGHTS: [(&str, &[usize], Option<usize>); 7] = [
    ("scale", &[4], None),
    ("split up", &[7, 4], Some(0)),
    ("split up bias", &[7], Some(0)),
    ("split down", &[4, 7], Some(1)),
    ("down bias", &[4], None),
    ("split head", &[5, 4], Some(0)),
    ("slope", &[1], None),
];

fn linears(weights: &[Var]) -> [Linear; 3] {
    let at = |index: usize| weights[index].as_tensor().clone();
    [Linear::new(at(1), Some(at(2))), Linear::new(at(3), Some(at(4))), Linear::new(at(5), None)]
}

fn loss(logits: &Tensor) -> Result<Tensor> {
    (logits.sqr()? * noise(logits.dims()[1..].to_vec(), 9)?.broadcast_as(logits.shape())?)?
        .mean_all()
}

#[test]
fn outputs_gradients_and_their_norm_on_a_mesh_match_one_process() {
    for (data, tensor) in [(1, 1), (1, 2), (1, 3), (2, 2)] {
        job(data * tensor, move |world| {
            let mesh = block_on(world.mesh([("data", data), ("tensor", tensor)]))?;
            let (data, tensor, batch) =
                (mesh.axis("data")?, mesh.axis("tensor")?, noise((2, 3, 4), 8)?);
            let whole = Vec::from_iter(
                (0..7).map(|it| Var::from_tensor(&noise(WEIGHTS[it].1, it).unwrap()).unwrap()),
            );
            let [up, down, head] = linears(&whole);
            let input = batch.broadcast_mul(&whole[0])?;
            let logits = (input.apply(&up)?.broadcast_mul(&whole[6])?.gelu()?.apply(&down)?
                + input)?
                .apply(&head)?;
            let expected = loss(&logits)?.backward()?;

            let cut = |index: usize, it: &Tensor| {
                WEIGHTS[index].2.map_or(Ok(it.detach()), |dim| shard(tensor, it, dim))
            };
            let own = Vec::from_iter(
                (0..7).map(|it| Var::from_tensor(&cut(it, &whole[it]).unwrap()).unwrap()),
            );
            let variables = VarMap::new();
            variables
                .data()
                .lock()
                .unwrap()
                .extend(WEIGHTS.iter().map(|it| it.0.to_owned()).zip(own.clone()));
            if tensor.rank() > 0 {
                own[0].set(&noise(4, 99)?)?;
            }
            broadcast(tensor, &variables, |name| name.starts_with("split"))?;
            let (mut replicas, [up, down, head]) =
                (DataParallel::new(data, &variables)?, linears(&own));
            let (up, head) =
                (ColumnParallelLinear::new(tensor, up), ColumnParallelLinear::new(tensor, head));
            let input = shard(data, &batch, 0)?.broadcast_mul(&own[0])?;
            let hidden = (input
                .apply(&up)?
                .broadcast_mul(&sum_gradient(tensor, &own[6])?)?
                .gelu()?
                .apply(&RowParallelLinear::new(tensor, down))?
                + input)?;
            let gathered = gather(tensor, &hidden.apply(&head)?)?;
            assert!(deviation(&elements(&gathered), &elements(&shard(data, &logits, 0)?)) < 1e-6);

            let (mut gradients, mut square) = (replicas.backward(&loss(&gathered)?)?, 0.0);
            for (index, (own, whole)) in own.iter().zip(&whole).enumerate() {
                let (got, expected) = (gradients.get(own).unwrap(), expected.get(whole).unwrap());
                assert!(
                    deviation(&elements(got), &elements(&cut(index, expected)?)) < 1e-7,
                    "{}",
                    WEIGHTS[index].0
                );
                square += elements(expected).iter().map(|&it| f64::from(it).powi(2)).sum::<f64>();
            }
            assert_eq!(replicas.clip(&mut gradients, 1e9).is_ok(), tensor.size() == 1);
            let norm = replicas
                .clip_split(&mut gradients, 1e9, tensor, |name| name.starts_with("split"))?;
            assert!((norm / square.sqrt() - 1.0).abs() < 1e-5, "{norm}");
            Ok(())
        });
    }
}
