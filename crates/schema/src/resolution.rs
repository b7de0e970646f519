//! Whether one Avro schema can read what another wrote.
//!
//! `apache-avro` judges the simple types. Records and unions are walked here, because its own walk does not follow
//! references to named types, and refuses the renamed records that Pulsar accepts.

use std::collections::HashMap;

use apache_avro::Schema;
use apache_avro::schema::{Name, SchemaKind};
use apache_avro::schema_compatibility::SchemaCompatibility;

use crate::avro::{Avro, Record, Type, TypeId};

/// References let a small schema be walked deeply and for long, so both are bounded.
const DEPTH_MAX: usize = 200;
const STEPS_MAX: usize = 500_000;
/// Each pair of records is remembered. It counts as this many steps, which bounds the memory of a walk too.
const STEPS_PER_PAIR: usize = 10;

pub(crate) fn can_read(writer: &Avro, reader: &Avro) -> Result<(), String> {
    let mut walk = Walk { writer, reader, is_readable: HashMap::new(), steps: 0 };
    let outcome = walk.compare(writer.root, reader.root, 0);
    if walk.steps > STEPS_MAX { Err("the schemas are too intricate to compare".into()) } else { outcome }
}

struct Walk<'a> {
    writer: &'a Avro,
    reader: &'a Avro,
    /// The pairs of records seen so far. One that is still being compared counts as readable, which ends recursive types.
    is_readable: HashMap<(TypeId, TypeId), bool>,
    steps: usize,
}

impl Walk<'_> {
    fn compare(&mut self, writer_id: TypeId, reader_id: TypeId, depth: usize) -> Result<(), String> {
        self.steps += if depth > DEPTH_MAX { STEPS_MAX } else { 1 };
        if self.steps > STEPS_MAX {
            return Err(String::new());
        }
        let writer = self.writer.get(writer_id);
        let reader = self.reader.get(reader_id);
        let depth = depth + 1;
        let is_readable = match (writer, reader) {
            (Type::Union(branches), _) => {
                return branches.iter().try_for_each(|branch| self.compare(*branch, reader_id, depth));
            }
            (_, Type::Union(branches)) => return self.compare_with_union(writer_id, branches, depth),
            (Type::Array(written), Type::Array(read)) | (Type::Map(written), Type::Map(read)) => {
                return self.compare(*written, *read, depth);
            }
            (Type::Record(written), Type::Record(read)) => match self.is_readable.get(&(writer_id, reader_id)) {
                Some(&is_readable) => is_readable,
                None => {
                    self.steps += STEPS_PER_PAIR;
                    self.is_readable.insert((writer_id, reader_id), true);
                    let outcome = self.compare_records(written, read, depth);
                    self.is_readable.insert((writer_id, reader_id), outcome.is_ok());
                    return outcome;
                }
            },
            (Type::Simple(written), Type::Simple(read)) => match (&**written, &**read) {
                (Schema::Enum(written), Schema::Enum(read)) => written.name.name() == read.name.name(),
                (written, read) => SchemaCompatibility::can_read(written, read).is_ok(),
            },
            _ => false,
        };
        if is_readable { Ok(()) } else { Err(format!("{} cannot be read as {}", describe(writer), describe(reader))) }
    }

    /// A branch with the writer's name decides alone. If there is none, any branch that can read it will do.
    fn compare_with_union(&mut self, writer_id: TypeId, branches: &[TypeId], depth: usize) -> Result<(), String> {
        self.steps += branches.len() / 16;
        let writer = self.writer.get(writer_id);
        let name_of = |branch: &TypeId| self.reader.get(*branch).name();
        let same_name = writer.name().and_then(|name| {
            let same_full_name = branches.iter().find(|branch| name_of(branch) == Some(name));
            same_full_name
                .or_else(|| branches.iter().find(|branch| name_of(branch).map(Name::name) == Some(name.name())))
        });
        match same_name {
            Some(branch) => self.compare(writer_id, *branch, depth),
            None if branches.iter().any(|branch| self.compare(writer_id, *branch, depth).is_ok()) => Ok(()),
            None => Err(format!("no branch of the union can read {}", describe(writer))),
        }
    }

    fn compare_records(&mut self, writer: &Record, reader: &Record, depth: usize) -> Result<(), String> {
        for field in &reader.fields {
            self.steps += 1 + field.aliases.len();
            let outcome = match [&field.name].into_iter().chain(&field.aliases).find_map(|name| writer.field(name)) {
                Some(written) => self.compare(written.type_id, field.type_id, depth),
                None if field.has_default => Ok(()),
                None => Err("it is not written, and has no default that fits its type".into()),
            };
            outcome.map_err(|why| format!("field {:.64}: {why:.300}", field.name))?;
        }
        Ok(())
    }
}

fn describe(described: &Type) -> String {
    let kind = match described {
        Type::Simple(schema) => format!("{:?}", SchemaKind::from(&**schema)).to_lowercase(),
        Type::Array(_) => "array".into(),
        Type::Map(_) => "map".into(),
        Type::Union(_) => "union".into(),
        Type::Record(_) => "record".into(),
    };
    described.name().map_or_else(|| kind.clone(), |name| format!("{kind} {:.64}", name.name()))
}
