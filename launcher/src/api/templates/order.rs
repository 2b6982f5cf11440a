//! What a client says to build, and the recipe that E2B means by it.

use aenv_builder::{Login, Order};
use aenv_recipe::{Action, Base, Owner, Recipe, Source, Stage, Step};
use serde::Deserialize;
use utoipa::ToSchema;

use crate::api::error::ApiError;

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct StartBuild {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<RegistryLogin>,
    force: Option<bool>,
    steps: Option<Vec<BuildStep>>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    /// What `aenv build` sends, in place of a base and steps.
    #[schema(value_type = Option<Object>)]
    recipe: Option<Recipe>,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
enum RegistryLogin {
    Registry {
        username: String,
        password: String,
    },
    Gcp {
        #[serde(rename = "serviceAccountJson")]
        service_account_json: String,
    },
    /// It is refused.
    Aws {},
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct BuildStep {
    /// `RUN`, `COPY`, `ENV`, `WORKDIR` or `USER`.
    r#type: String,
    args: Option<Vec<String>>,
    force: Option<bool>,
    files_hash: Option<String>,
}

impl StartBuild {
    /// A bare template gets neither E2B's account nor its tools.
    pub fn into_order(self, is_bare: bool) -> Result<Order, ApiError> {
        let given = |text: Option<String>| text.filter(|text| !text.trim().is_empty());
        let steps = self.steps.unwrap_or_default();
        let mut recipe = match (given(self.from_image), given(self.from_template), self.recipe) {
            (Some(image), None, None) => of_steps(Base::Image(image), steps)?,
            (None, Some(template), None) => of_steps(Base::Template(template), steps)?,
            (None, None, Some(recipe)) if steps.is_empty() => recipe,
            _ => {
                return Err(ApiError::invalid(
                    "give one of fromImage, fromTemplate, and recipe with no steps",
                ));
            }
        };
        recipe.start_command = given(self.start_cmd.or(recipe.start_command));
        recipe.ready_command = given(self.ready_cmd.or(recipe.ready_command));
        for stage in recipe.stages.iter_mut().filter(|_| is_bare) {
            stage.steps.retain(|step| !matches!(step.action, Action::AddAccount { .. } | Action::AddTools));
        }
        let login = self.from_image_registry.map(RegistryLogin::into_login).transpose()?;
        Ok(Order { recipe, login, force: self.force == Some(true) })
    }
}

impl RegistryLogin {
    fn into_login(self) -> Result<Login, ApiError> {
        match self {
            Self::Registry { username, password } => Ok(Login { username, password }),
            Self::Gcp { service_account_json: password } => {
                Ok(Login { username: "_json_key".into(), password })
            }
            Self::Aws {} => Err(ApiError::invalid(
                "aenv does not support `fromImageRegistry` of type `aws`; log in as `AWS`, with the output of \
                 `aws ecr get-login-password` for a password",
            )),
        }
    }
}

fn of_steps(base: Base, written: Vec<BuildStep>) -> Result<Recipe, ApiError> {
    let first =
        |title: &str, action| Step { label: "base".into(), title: title.into(), force: false, action };
    let mut steps = vec![
        first("Add the account `user`", Action::AddAccount { as_default: matches!(base, Base::Image(_)) }),
        first("Add the usual tools", Action::AddTools),
    ];
    for (step, number) in written.into_iter().zip(1..) {
        steps.push(step.translate(number).map_err(|why| ApiError::invalid(format!("step {number}: {why}")))?);
    }
    Ok(Recipe { stages: vec![Stage { base, steps }], start_command: None, ready_command: None })
}

impl BuildStep {
    fn translate(self, number: usize) -> Result<Step, String> {
        let (kind, args) = (self.r#type.to_ascii_uppercase(), self.args.unwrap_or_default());
        let optional = |index: usize| args.get(index).filter(|text| !text.is_empty()).cloned();
        let (action, shown) = match (&*kind, &args[..]) {
            ("RUN", [script] | [script, _]) => {
                let command = ["/bin/bash", "-l", "-c", script].map(Into::into).into();
                (
                    Action::Run { command, user: optional(1), env: Default::default(), mounts: Vec::new() },
                    script.clone(),
                )
            }
            ("COPY" | "ADD", [source, destination, rest @ ..]) if rest.len() <= 2 => {
                let hash = self.files_hash.ok_or("it has no filesHash")?;
                let action = Action::Copy {
                    source: Source::Context { hash, path: Some(before_wildcards(source)) },
                    destination: destination.clone(),
                    owner: optional(2).map_or(Owner::CurrentUser, Owner::Named),
                    mode: optional(3),
                };
                (action, format!("{source} {destination}"))
            }
            ("ENV", pairs) if pairs.len() % 2 == 0 => {
                let values = pairs.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())).collect();
                // The values may be secrets.
                let names: Vec<_> = pairs.iter().step_by(2).map(String::as_str).collect();
                (Action::Env { values, expand: true }, names.join(" "))
            }
            ("WORKDIR", [path]) => (Action::Workdir(path.clone()), path.clone()),
            ("USER", [name]) => (Action::User { name: name.clone(), create: true }, name.clone()),
            ("RUN" | "COPY" | "ADD" | "ENV" | "WORKDIR" | "USER", _) => {
                return Err(format!("{kind} does not take {} arguments", args.len()));
            }
            _ => return Err(format!("aenv does not support the type {kind:.40?}")),
        };
        Ok(Step {
            label: number.to_string(),
            title: format!("{kind} {shown}"),
            force: self.force == Some(true),
            action,
        })
    }
}

/// The archive holds only what matched, so copying the folder above the first wildcard copies just that.
fn before_wildcards(source: &str) -> String {
    let is_plain = |part: &&str| !part.contains(['*', '?', '[', '{']);
    let mut parts = Vec::new();
    for part in source.split(['/', '\\']).take_while(is_plain).filter(|part| !["", "."].contains(part)) {
        if part != ".." || parts.pop_if(|last| *last != "..").is_none() {
            parts.push(part);
        }
    }
    parts.join("/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_is_cut_before_its_wildcards() {
        for (source, path) in
            [("./a/b/", "a/b"), ("a/**/*.py", "a"), ("*.txt", ""), ("a/../b", "b"), ("../../a", "../../a")]
        {
            assert_eq!(before_wildcards(source), path);
        }
    }
}
