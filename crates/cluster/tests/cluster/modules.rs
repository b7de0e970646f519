//! The crate's own structure.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// The code of each module by its path, without comments and unit tests. The root's path is `crate`.
fn read_modules(folder: &Path, path: &str, modules: &mut BTreeMap<String, String>) {
    for entry in fs::read_dir(folder).unwrap() {
        let file = entry.unwrap().path();
        let module = match file.file_stem().unwrap().to_str().unwrap() {
            "lib" | "mod" => path.to_owned(),
            name => format!("{path}::{name}"),
        };
        if file.is_dir() {
            read_modules(&file, &module, modules);
        } else {
            let text = fs::read_to_string(&file).unwrap();
            let lines = text.lines().take_while(|line| *line != "#[cfg(test)]");
            modules.insert(module, lines.filter(|line| !line.trim_start().starts_with("//")).collect());
        }
    }
}

/// The module that each `crate::` path in `code` leads to.
fn imports<'a>(code: &str, modules: &'a BTreeMap<String, String>) -> BTreeSet<&'a str> {
    let target = |(start, _)| {
        let path = &code[start..];
        let leads_to = |module: &&String| path.strip_prefix(*module).is_some_and(|rest| rest.starts_with([':', ';']));
        modules.keys().filter(leads_to).max_by_key(|module| module.len()).unwrap().as_str()
    };
    code.match_indices("crate::").map(target).collect()
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let mut modules = BTreeMap::new();
    read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "crate", &mut modules);
    let mut graph = BTreeMap::new();
    for (module, code) in &modules {
        assert!(!code.contains("super::") && !code.contains("self::"), "{module} must import by `crate::` paths");
        graph.insert(module.as_str(), imports(code, &modules));
    }
    assert!(graph["crate::router"].contains("crate::ownership"), "the imports were not understood: {graph:?}");
    // Modules that import none of those that are left are taken away, until only circles and their users remain.
    while let Some(&leaf) = graph.keys().find(|module| graph[*module].iter().all(|used| !graph.contains_key(used))) {
        graph.remove(leaf);
    }
    assert!(graph.is_empty(), "some of these modules import each other; move what they share down: {:?}", graph.keys());
}
