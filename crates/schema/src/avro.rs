//! Parses Avro definitions as leniently as Pulsar does, in memory that is proportional to their size.
//!
//! Pulsar's clients write things that Avro's specification forbids: `$` in the names of Java's inner classes, defaults
//! that do not fit their fields, and one type defined twice. `apache-avro` refuses those, and it copies each record once
//! for every record around it. So it is given only names and the types that contain no others, and the containers are
//! kept here.

use std::collections::{HashMap, HashSet};
use std::mem::discriminant;

use apache_avro::Schema;
use apache_avro::schema::Name;
use serde_json::json;

use crate::json::{Json, Object};

const PRIMITIVES: [(&str, Schema); 8] = [
    ("null", Schema::Null),
    ("boolean", Schema::Boolean),
    ("int", Schema::Int),
    ("long", Schema::Long),
    ("float", Schema::Float),
    ("double", Schema::Double),
    ("bytes", Schema::Bytes),
    ("string", Schema::String),
];
const NAME_BYTES_MAX: usize = 1024;
/// Each use of a type is looked up with its namespace, which the definition may spell only once.
const ALL_NAMES_BYTES_MAX: usize = 1 << 20;

/// The types of one definition.
pub(crate) struct Avro {
    types: Vec<Type>,
    pub(crate) root: TypeId,
}

/// A type's place in its definition. Every use of a primitive or a named type has the same one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct TypeId(usize);

pub(crate) enum Type {
    /// A primitive, an enum or a fixed type.
    Simple(Box<Schema>),
    Array(TypeId),
    Map(TypeId),
    Union(Vec<TypeId>),
    Record(Box<Record>),
}

pub(crate) struct Record {
    name: Name,
    /// These are sorted by name.
    pub(crate) fields: Vec<Field>,
}

pub(crate) struct Field {
    pub(crate) name: String,
    pub(crate) aliases: Vec<String>,
    pub(crate) type_id: TypeId,
    /// Whether it has a default that fits its type.
    pub(crate) has_default: bool,
}

impl Avro {
    pub(crate) fn parse(data: &[u8]) -> Result<Self, String> {
        let json = Json::parse(data)?;
        if let Json::List(_) = json {
            return Err("a union cannot be a topic's schema".into());
        }
        let types = PRIMITIVES.into_iter().map(|(_, primitive)| Type::Simple(primitive.into())).collect();
        let mut parser = Parser { types, defined: HashMap::new(), name_bytes: 0 };
        let root = parser.any(&json, "")?;
        Ok(Self { types: parser.types, root })
    }

    pub(crate) fn get(&self, id: TypeId) -> &Type {
        &self.types[id.0]
    }
}

impl Type {
    pub(crate) fn name(&self) -> Option<&Name> {
        match self {
            Self::Simple(schema) => schema.name(),
            Self::Record(record) => Some(&record.name),
            _ => None,
        }
    }
}

impl Record {
    pub(crate) fn field(&self, name: &str) -> Option<&Field> {
        let index = self.fields.binary_search_by(|field| field.name.as_str().cmp(name)).ok()?;
        Some(&self.fields[index])
    }
}

struct Parser<'a> {
    types: Vec<Type>,
    /// The named types and their JSON, by full name.
    defined: HashMap<String, (TypeId, &'a Object)>,
    /// The bytes of the full names that have been defined or used.
    name_bytes: usize,
}

impl<'a> Parser<'a> {
    fn add(&mut self, new: Type) -> TypeId {
        self.types.push(new);
        TypeId(self.types.len() - 1)
    }

    fn any(&mut self, json: &'a Json, namespace: &str) -> Result<TypeId, String> {
        let object = match json {
            Json::Text(name) => return self.reference(name, namespace),
            Json::List(branches) => return self.union(branches, namespace),
            Json::Object(object) => object,
            _ => return Err("a type must be a name, a list or an object".into()),
        };
        let container = match object.text("type")? {
            "array" => Type::Array(self.any(object.member("items")?, namespace)?),
            "map" => Type::Map(self.any(object.member("values")?, namespace)?),
            "record" | "error" | "enum" | "fixed" => return self.named(object, namespace),
            name => return self.reference(name, namespace),
        };
        Ok(self.add(container))
    }

    fn reference(&mut self, name: &str, namespace: &str) -> Result<TypeId, String> {
        if let Some(index) = PRIMITIVES.iter().position(|(primitive, _)| *primitive == name) {
            return Ok(TypeId(index));
        }
        let full = full_name(name, namespace);
        self.count_name(&strict_letters(&full))?;
        let found = self.defined.get(&full).or_else(|| self.defined.get(name));
        found.map(|(id, _)| *id).ok_or_else(|| format!("the type {name:?} is not defined"))
    }

    fn count_name(&mut self, strict: &str) -> Result<(), String> {
        self.name_bytes += strict.len();
        if self.name_bytes > ALL_NAMES_BYTES_MAX {
            return Err(format!(
                "its types' full names, counted at each use, may have {ALL_NAMES_BYTES_MAX} bytes at most"
            ));
        }
        Ok(())
    }

    fn union(&mut self, json: &'a [Json], namespace: &str) -> Result<TypeId, String> {
        let mut branches = Vec::with_capacity(json.len());
        let mut seen_ids = HashSet::new();
        let mut seen_containers = HashSet::new();
        for branch in json {
            let id = self.any(branch, namespace)?;
            let is_new = match &self.types[id.0] {
                Type::Union(_) => return Err("a union may not lie directly in another union".into()),
                container @ (Type::Array(_) | Type::Map(_)) => seen_containers.insert(discriminant(container)),
                _ => seen_ids.insert(id),
            };
            if !is_new {
                return Err("a union may not have the same type twice".into());
            }
            branches.push(id);
        }
        Ok(self.add(Type::Union(branches)))
    }

    fn named(&mut self, object: &'a Object, outer_namespace: &str) -> Result<TypeId, String> {
        let full = full_name(object.text("name")?, object.text("namespace").unwrap_or(outer_namespace));
        if full.len() > NAME_BYTES_MAX {
            return Err(format!("a type's full name may have {NAME_BYTES_MAX} bytes at most"));
        }
        match self.defined.get(&full) {
            Some(&(id, earlier)) if earlier == object => return Ok(id),
            Some(_) => return Err(format!("the type {full:?} is defined twice, differently")),
            None => {}
        }
        let name = strict_letters(full.trim_start_matches('.'));
        self.count_name(&name)?;
        let simple = |json| Schema::parse(json).map(|schema| Type::Simple(schema.into()));
        let new = match object.text("type")? {
            "enum" => {
                // Symbols may change freely, so they are checked and not kept.
                check_symbols(object.member("symbols")?)?;
                simple(json!({"type": "enum", "name": name, "symbols": []}))
            }
            "fixed" => match object.member("size")? {
                Json::Number(size) => simple(json!({"type": "fixed", "name": name, "size": size})),
                _ => return Err("\"size\" must be a number".into()),
            },
            _ => Name::new(name.as_str()).map(|name| Type::Record(Record { name, fields: Vec::new() }.into())),
        };
        // A record is known before its fields are read, since they may refer to it.
        let id = self.add(new.map_err(|error| error.to_string())?);
        self.defined.insert(full.clone(), (id, object));
        if let Type::Record(_) = self.types[id.0] {
            let fields = self.fields(object, full.rsplit_once('.').map_or("", |(namespace, _)| namespace))?;
            if let Type::Record(record) = &mut self.types[id.0] {
                record.fields = fields;
            }
        }
        Ok(id)
    }

    fn fields(&mut self, record: &'a Object, namespace: &str) -> Result<Vec<Field>, String> {
        let json = record.member("fields")?.as_list().ok_or("\"fields\" must be a list")?;
        let mut fields: Vec<_> = json.iter().map(|field| self.field(field, namespace)).collect::<Result<_, _>>()?;
        fields.sort_unstable_by(|one, other| one.name.cmp(&other.name));
        match fields.windows(2).find(|pair| pair[0].name == pair[1].name) {
            Some(pair) => Err(format!("two fields are named {:?}", pair[0].name)),
            None => Ok(fields),
        }
    }

    fn field(&mut self, json: &'a Json, namespace: &str) -> Result<Field, String> {
        let object = json.as_object().ok_or("a field must be an object")?;
        let name = object.text("name")?;
        check_word(name)?;
        let type_id = self.any(object.member("type")?, namespace)?;
        let aliases = match object.get("aliases") {
            None | Some(Json::Null) => Vec::new(),
            Some(aliases) => texts(aliases)?.into_iter().map(String::from).collect(),
        };
        let has_default = object.get("default").is_some_and(|default| self.fits(default, type_id));
        Ok(Field { name: name.to_owned(), aliases, type_id, has_default })
    }

    /// Only the outermost level of the default is looked at.
    fn fits(&self, default: &Json, id: TypeId) -> bool {
        match &self.types[id.0] {
            Type::Union(branches) => branches.iter().any(|branch| self.fits(default, *branch)),
            Type::Array(_) => matches!(default, Json::List(_)),
            Type::Map(_) | Type::Record(_) => matches!(default, Json::Object(_)),
            Type::Simple(schema) => match **schema {
                Schema::Null => matches!(default, Json::Null),
                Schema::Boolean => matches!(default, Json::Bool(_)),
                Schema::Int | Schema::Long => matches!(default, Json::Number(_)),
                // "NaN" and the infinities are written as strings.
                Schema::Float | Schema::Double => matches!(default, Json::Number(_) | Json::Text(_)),
                _ => matches!(default, Json::Text(_)),
            },
        }
    }
}

fn texts(json: &Json) -> Result<Vec<&str>, String> {
    let all = json.as_list().and_then(|items| items.iter().map(Json::as_text).collect());
    all.ok_or_else(|| "symbols and aliases must be lists of strings".into())
}

fn check_symbols(json: &Json) -> Result<(), String> {
    let mut seen = HashSet::new();
    for symbol in texts(json)? {
        check_word(symbol)?;
        if !seen.insert(symbol) {
            return Err(format!("the symbol {symbol:?} is listed twice"));
        }
    }
    Ok(())
}

/// Checks the name of a field or a symbol.
fn check_word(word: &str) -> Result<(), String> {
    let is_letter = |c: char| c.is_alphanumeric() || c == '_' || c == '$';
    if word.is_empty() || word.starts_with(|c: char| c.is_ascii_digit()) || !word.chars().all(is_letter) {
        return Err(format!("{word:?} is not a valid name for a field or a symbol"));
    }
    Ok(())
}

fn full_name(name: &str, namespace: &str) -> String {
    if name.contains('.') || namespace.is_empty() { name.to_owned() } else { format!("{namespace}.{name}") }
}

/// Spells the letters that Java allows in a name with those that Avro's specification allows.
fn strict_letters(name: &str) -> String {
    let mut strict = String::with_capacity(name.len());
    for c in name.chars() {
        if c == '$' || (!c.is_ascii() && c.is_alphanumeric()) {
            strict.push_str(&format!("_u{:04X}_", u32::from(c)));
        } else {
            strict.push(c);
        }
    }
    strict
}
