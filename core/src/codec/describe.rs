//! Writes a type's structure for people to compare.

use super::schema::{Kind, NodeId, Schema};

/// Appends the structure to `text`, and gives up once that is longer than `limit`.
pub(super) fn describe(schema: &Schema, text: &mut String, limit: usize) {
    Describer { schema, text, limit, enclosing: Vec::new() }.node(Schema::ROOT);
}

struct Describer<'a> {
    schema: &'a Schema,
    text: &'a mut String,
    limit: usize,
    enclosing: Vec<NodeId>,
}

impl Describer<'_> {
    fn node(&mut self, id: NodeId) {
        if self.text.len() > self.limit {
            return;
        }
        if self.enclosing.contains(&id) {
            return self.text.push_str("recursive");
        }
        self.enclosing.push(id);
        let node = &self.schema.nodes[id];
        match (node.kind, &node.children[..]) {
            (Kind::Tuple, [first, rest @ ..])
                if rest.len() > 1 && rest.iter().all(|id| id == first) =>
            {
                self.list("[", &[*first], &format!("; {}]", node.children.len()));
            }
            (Kind::Tuple, children) => self.list("(", children, ")"),
            (Kind::Struct | Kind::Enum, _) => self.members(id),
            (kind, []) => self.text.push_str(kind.name()),
            (kind, children) => self.list(&format!("{}<", kind.name()), children, ">"),
        }
        self.enclosing.pop();
    }

    fn list(&mut self, open: &str, children: &[NodeId], close: &str) {
        self.text.push_str(open);
        for (index, &child) in children.iter().enumerate() {
            self.text.push_str(if index == 0 { "" } else { ", " });
            self.node(child);
        }
        self.text.push_str(close);
    }

    fn members(&mut self, id: NodeId) {
        let node = &self.schema.nodes[id];
        self.text.push_str(node.kind.name());
        if node.names.len() != node.children.len() {
            // Aliases hide which name goes with which member.
            return self.list(&format!(" {{ {}: ", node.names.join("/")), &node.children, " }");
        }
        for (index, (name, &child)) in node.names.iter().zip(&node.children).enumerate() {
            self.text.push_str(if index == 0 { " { " } else { ", " });
            self.text.push_str(name);
            if node.kind == Kind::Struct || self.schema.nodes[child].kind != Kind::Unit {
                self.text.push_str(": ");
                self.node(child);
            }
        }
        self.text.push_str(if node.names.is_empty() { " {}" } else { " }" });
    }
}
