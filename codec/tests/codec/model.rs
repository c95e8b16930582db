//! Types that are made at run time, and behave as serde's derived ones do.

use std::{cell::RefCell, collections::BTreeMap, fmt};

use fastrand::Rng;
use half::{bf16, f16};
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{self, DeserializeSeed, EnumAccess, IgnoredAny, MapAccess, SeqAccess, VariantAccess},
    ser::{SerializeStruct, SerializeTuple},
};

type Name = &'static str;

const NAMES: [Name; 5] = ["rate", "decay", "step", "Meters", ""];

macro_rules! scalars {
    ($($kind:ident($type:ty),)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Scalar { $($kind,)* }

        impl Scalar {
            const ALL: &[Self] = &[$(Self::$kind,)*];

            fn size(self) -> usize {
                match self { $(Self::$kind => size_of::<$type>(),)* }
            }

            fn write<S: Serializer>(self, bytes: &[u8], out: S) -> Result<S::Ok, S::Error> {
                match self { $(Self::$kind => bytemuck::pod_read_unaligned::<$type>(bytes).serialize(out),)* }
            }

            fn write_vec<S: Serializer>(self, bytes: &[u8], out: S) -> Result<S::Ok, S::Error> {
                match self { $(Self::$kind => bytemuck::pod_collect_to_vec::<_, $type>(bytes).serialize(out),)* }
            }

            fn read<'de, D: Deserializer<'de>>(self, from: D) -> Result<Vec<u8>, D::Error> {
                Ok(match self { $(Self::$kind => bytemuck::bytes_of(&<$type>::deserialize(from)?).into(),)* })
            }

            fn read_vec<'de, D: Deserializer<'de>>(self, from: D) -> Result<Vec<u8>, D::Error> {
                Ok(match self { $(Self::$kind => bytemuck::cast_slice(&Vec::<$type>::deserialize(from)?).into(),)* })
            }
        }
    };
}

scalars! {
    U8(u8), U16(u16), U32(u32), U64(u64), U128(u128), I8(i8), I16(i16), I32(i32), I64(i64), I128(i128),
    F16(f16), Bf16(bf16), F32(f32), F64(f64),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Type {
    Number(Scalar),
    /// A real `Vec` of numbers, which is copied whole.
    Numbers(Scalar),
    Bool,
    Char,
    Text,
    Bytes,
    Unit,
    Option(Box<Type>),
    Newtype(Name, Box<Type>),
    Seq(Box<Type>),
    Tuple(Vec<Type>),
    Map(Box<[Type; 2]>),
    Struct(&'static [Name], Vec<Type>),
    /// A variant whose type is `Unit` has no data.
    Enum(&'static [Name], Vec<Type>),
}

/// Equal values mean the same. Numbers are kept as bytes, so NaNs compare too.
#[derive(Clone, Debug)]
pub enum Value {
    Number(Scalar, Vec<u8>),
    Numbers(Scalar, Vec<u8>),
    Bool(bool),
    Char(char),
    Text(String),
    Bytes(Vec<u8>),
    Unit,
    Option(Option<Box<Value>>),
    Newtype(Name, Box<Value>),
    Seq(Vec<Value>),
    Tuple(Vec<Value>),
    Map(Vec<(Value, Value)>),
    Struct(Vec<(Name, Value)>),
    Variant(Name, Box<Value>),
}

impl Value {
    /// Leaves out what has no meaning: the order of fields, and how a sequence is stored.
    pub fn meaning(&self) -> String {
        let all = |values: &[Value]| values.iter().map(Self::meaning).collect::<Vec<_>>().join(",");
        match self {
            Self::Numbers(kind, bytes) => {
                let numbers = bytes.chunks(kind.size()).map(|it| Self::Number(*kind, it.into()));
                Self::Seq(numbers.collect()).meaning()
            }
            Self::Option(Some(value)) => format!("Some({})", value.meaning()),
            Self::Newtype(name, value) => format!("{name}({})", value.meaning()),
            Self::Variant(name, value) => format!("::{name}({})", value.meaning()),
            Self::Seq(values) => format!("[{}]", all(values)),
            Self::Tuple(values) => format!("<{}>", all(values)),
            Self::Map(entries) => {
                let entries = entries.iter().map(|(key, value)| key.meaning() + &value.meaning());
                format!("map {}", entries.collect::<Vec<_>>().join(","))
            }
            Self::Struct(fields) => {
                let fields = fields.iter().map(|(name, value)| (name, value.meaning()));
                let fields = BTreeMap::from_iter(fields).into_iter();
                format!(
                    "{{{}}}",
                    String::from_iter(fields.map(|(name, it)| format!("{name}:{it};")))
                )
            }
            plain => format!("{plain:?}"),
        }
    }
}

fn names(random: &mut Rng, count: usize) -> &'static [Name] {
    let mut names = NAMES;
    random.shuffle(&mut names);
    names[..count].to_vec().leak()
}

/// Small numbers are common, since those fit into other types.
fn numbers(random: &mut Rng, kind: Scalar, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; kind.size() * count];
    match random.bool() {
        true => random.fill(&mut bytes),
        false => bytes.iter_mut().step_by(kind.size()).for_each(|low| *low = random.u8(..3)),
    }
    bytes
}

impl Type {
    pub fn random(random: &mut Rng, depth: usize) -> Self {
        let (kind, count) = (*random.choice(Scalar::ALL).unwrap(), random.usize(1..4));
        let (choice, names) = (random.u8(..if depth == 0 { 8 } else { 20 }), names(random, count));
        let mut part = || Self::random(random, depth - 1);
        match choice {
            0 | 1 => Self::Number(kind),
            2 => Self::Numbers(kind),
            3 => Self::Bool,
            4 => Self::Char,
            5 => Self::Text,
            6 => Self::Bytes,
            7 => Self::Unit,
            8 | 9 => Self::Option(part().into()),
            10 => Self::Newtype(names[0], part().into()),
            11 | 12 => Self::Seq(part().into()),
            13 => Self::Tuple((0..count).map(|_| part()).collect()),
            14 => Self::Map([part(), part()].into()),
            15 | 16 => Self::Enum(names, (0..count).map(|_| part()).collect()),
            _ => Self::Struct(names, (0..count).map(|_| part()).collect()),
        }
    }

    fn parts(&mut self) -> &mut [Type] {
        match self {
            Self::Option(part) | Self::Newtype(_, part) | Self::Seq(part) => {
                std::slice::from_mut(part)
            }
            Self::Map(parts) => &mut parts[..],
            Self::Tuple(parts) | Self::Struct(_, parts) | Self::Enum(_, parts) => parts,
            _ => &mut [],
        }
    }

    /// Makes one change, such as two builds of a program may differ in.
    pub fn edit(&mut self, random: &mut Rng) {
        if !self.parts().is_empty() && random.u8(..3) > 0 {
            return random.choice(self.parts()).unwrap().edit(random);
        }
        let kind = *random.choice(Scalar::ALL).unwrap();
        match (random.u8(..8), &mut *self) {
            (0, _) => *self = Self::random(random, 1),
            (1, _) => *self = Self::Option(self.clone().into()),
            (2, _) => *self = Self::Newtype(names(random, 1)[0], self.clone().into()),
            (_, Self::Number(own) | Self::Numbers(own)) => *own = kind,
            (3, Self::Struct(own, parts) | Self::Enum(own, parts)) => {
                *own = names(random, parts.len());
            }
            (4, Self::Struct(own, parts) | Self::Enum(own, parts)) if parts.len() > 1 => {
                *own = &own[1..];
                parts.remove(0);
            }
            (5, Self::Struct(own, parts) | Self::Enum(own, parts)) => {
                *own = [own, &["added"][..]].concat().leak();
                parts.push(Self::Option(Self::Bool.into()));
            }
            (choice, Self::Struct(own, parts) | Self::Enum(own, parts)) => {
                *own = Vec::from_iter(own.iter().rev().copied()).leak();
                if choice == 6 {
                    parts.reverse();
                }
            }
            (_, Self::Text) => *self = Self::Bytes,
            (_, Self::Bytes) => *self = Self::Numbers(Scalar::U8),
            _ => *self = self.parts().first().cloned().unwrap_or(Self::Text),
        }
    }

    pub fn value(&self, random: &mut Rng) -> Value {
        let count = random.usize(..4);
        let long = if random.u8(..20) == 0 { 5000 } else { count };
        match self {
            Self::Number(kind) => Value::Number(*kind, numbers(random, *kind, 1)),
            Self::Numbers(kind) => Value::Numbers(*kind, numbers(random, *kind, long)),
            Self::Bool => Value::Bool(random.bool()),
            Self::Char => Value::Char(random.char(..)),
            Self::Text if count == 0 => Value::Text(names(random, 1)[0].into()),
            Self::Text => Value::Text((0..count).map(|_| random.char(..)).collect()),
            Self::Bytes => Value::Bytes(numbers(random, Scalar::U8, long)),
            Self::Unit => Value::Unit,
            Self::Option(part) => Value::Option((count > 0).then(|| part.value(random).into())),
            Self::Newtype(name, part) => Value::Newtype(name, part.value(random).into()),
            Self::Seq(part) => Value::Seq((0..count).map(|_| part.value(random)).collect()),
            Self::Tuple(parts) => Value::Tuple(parts.iter().map(|it| it.value(random)).collect()),
            Self::Map(parts) => Value::Map(
                (0..count).map(|_| (parts[0].value(random), parts[1].value(random))).collect(),
            ),
            Self::Struct(names, parts) => Value::Struct(
                names.iter().zip(parts).map(|(name, part)| (*name, part.value(random))).collect(),
            ),
            Self::Enum(names, parts) => {
                let index = random.usize(..parts.len());
                Value::Variant(names[index], parts[index].value(random).into())
            }
        }
    }

    /// Makes this the type that a [`Value`] is deserialized as, on this thread.
    pub fn expect(&self) {
        EXPECTED.set(self.clone());
    }
}

thread_local! {
    static EXPECTED: RefCell<Type> = const { RefCell::new(Type::Unit) };
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Number(kind, bytes) => kind.write(bytes, out),
            Self::Numbers(kind, bytes) => kind.write_vec(bytes, out),
            Self::Bool(value) => value.serialize(out),
            Self::Char(value) => value.serialize(out),
            Self::Text(value) => value.serialize(out),
            Self::Bytes(value) => out.serialize_bytes(value),
            Self::Unit => out.serialize_unit(),
            Self::Option(value) => value.serialize(out),
            Self::Newtype(name, value) => out.serialize_newtype_struct(name, value),
            Self::Seq(values) => values.serialize(out),
            Self::Tuple(values) => {
                let mut tuple = out.serialize_tuple(values.len())?;
                values.iter().try_for_each(|value| tuple.serialize_element(value))?;
                tuple.end()
            }
            Self::Map(entries) => out.collect_map(entries.iter().map(|(key, value)| (key, value))),
            Self::Struct(fields) => {
                let mut record = out.serialize_struct("Model", fields.len())?;
                fields.iter().try_for_each(|(name, value)| record.serialize_field(name, value))?;
                record.end()
            }
            Self::Variant(name, value) => match **value {
                Self::Unit => out.serialize_unit_variant("Model", 0, name),
                _ => out.serialize_newtype_variant("Model", 0, name, value),
            },
        }
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        EXPECTED.with_borrow(|expected| expected.deserialize(from))
    }
}

impl<'de> DeserializeSeed<'de> for &Type {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        match self {
            Type::Number(kind) => Ok(Value::Number(*kind, kind.read(from)?)),
            Type::Numbers(kind) => Ok(Value::Numbers(*kind, kind.read_vec(from)?)),
            Type::Bool => bool::deserialize(from).map(Value::Bool),
            Type::Char => char::deserialize(from).map(Value::Char),
            Type::Text => String::deserialize(from).map(Value::Text),
            Type::Bytes => Ok(Value::Bytes(bytes::Bytes::deserialize(from)?.into())),
            Type::Unit => <()>::deserialize(from).map(|()| Value::Unit),
            Type::Option(_) => from.deserialize_option(self),
            Type::Newtype(name, _) => from.deserialize_newtype_struct(name, self),
            Type::Seq(_) => from.deserialize_seq(self),
            Type::Tuple(parts) => from.deserialize_tuple(parts.len(), self),
            Type::Map(_) => from.deserialize_map(self),
            Type::Struct(names, _) => from.deserialize_struct("Model", names, self),
            Type::Enum(names, _) => from.deserialize_enum("Model", names, self),
        }
    }
}

fn refused<T, E: de::Error>() -> Result<T, E> {
    Err(E::custom("another kind of value"))
}

impl<'de> de::Visitor<'de> for &Type {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("the model's type")
    }

    fn visit_none<E: de::Error>(self) -> Result<Value, E> {
        if let Type::Option(_) = self { Ok(Value::Option(None)) } else { refused() }
    }

    fn visit_unit<E: de::Error>(self) -> Result<Value, E> {
        self.visit_none()
    }

    fn visit_some<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        let Type::Option(part) = self else { return refused() };
        Ok(Value::Option(Some(part.deserialize(from)?.into())))
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        let Type::Newtype(name, part) = self else { return refused() };
        Ok(Value::Newtype(name, part.deserialize(from)?.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut from: A) -> Result<Value, A::Error> {
        let mut each = |parts: &[Type]| -> Result<Vec<_>, _> {
            parts
                .iter()
                .map(|part| from.next_element_seed(part)?.map_or_else(refused, Ok))
                .collect()
        };
        Ok(match self {
            Type::Tuple(parts) => Value::Tuple(each(parts)?),
            Type::Struct(names, parts) => {
                Value::Struct(names.iter().copied().zip(each(parts)?).collect())
            }
            Type::Seq(part) => Value::Seq(
                std::iter::from_fn(|| from.next_element_seed(&**part).transpose())
                    .collect::<Result<_, _>>()?,
            ),
            _ => return refused(),
        })
    }

    /// As a derived one, it ignores unknown fields, and takes a missing `Option` for `None`.
    fn visit_map<A: MapAccess<'de>>(self, mut from: A) -> Result<Value, A::Error> {
        if let Type::Map(parts) = self {
            let next = || from.next_entry_seed(&parts[0], &parts[1]).transpose();
            return std::iter::from_fn(next).collect::<Result<_, _>>().map(Value::Map);
        }
        let Type::Struct(names, parts) = self else { return refused() };
        let default = |part| matches!(part, &Type::Option(_)).then_some(Value::Option(None));
        let mut values: Vec<_> = parts.iter().map(default).collect();
        while let Some(key) = from.next_key::<String>()? {
            match names.iter().position(|name| *name == key) {
                Some(index) => values[index] = Some(from.next_value_seed(&parts[index])?),
                None => drop(from.next_value::<IgnoredAny>()?),
            }
        }
        let fields = names.iter().zip(values).map(|(name, value)| Some((*name, value?)));
        fields.collect::<Option<_>>().map(Value::Struct).map_or_else(refused, Ok)
    }

    fn visit_enum<A: EnumAccess<'de>>(self, from: A) -> Result<Value, A::Error> {
        let Type::Enum(names, parts) = self else { return refused() };
        let (key, data) = from.variant::<String>()?;
        let Some(index) = names.iter().position(|name| *name == key) else { return refused() };
        let value = match &parts[index] {
            Type::Unit => data.unit_variant().map(|()| Value::Unit)?,
            part => data.newtype_variant_seed(part)?,
        };
        Ok(Value::Variant(names[index], value.into()))
    }
}
