//! Dockerfiles to recipes, and contexts to archives. `tests/test_build_command.py` builds them for real.

use std::fs;
use std::path::Path;

use aenv_recipe::context::{Archive, Choice, Context, Ignore};
use aenv_recipe::dockerfile::{Cause, Image, Item, Options, Surroundings, translate};
use aenv_recipe::{Action, Base, Owner, Recipe, Source};

#[derive(Default)]
struct Seen {
    images: Vec<String>,
    items: Vec<Item>,
}

impl Surroundings for Seen {
    async fn image(&mut self, reference: &str) -> Result<Image, Cause> {
        self.images.push(reference.into());
        Ok(Image { id: reference.into(), env: [("PATH".into(), "/opt".into())].into(), has_workdir: true })
    }

    async fn provide(&mut self, items: Vec<Item>) -> Result<String, Cause> {
        self.items.extend(items);
        Ok("0".repeat(64))
    }
}

fn read(text: impl AsRef<[u8]>, options: &Options) -> Result<(Recipe, Seen), String> {
    let mut seen = Seen::default();
    let recipe = futures::executor::block_on(translate(text.as_ref(), options, &mut seen));
    let recipe = recipe.map_err(|error| error.to_string())?;
    recipe.check().unwrap();
    Ok((recipe, seen))
}

fn actions(recipe: &Recipe) -> Vec<&Action> {
    recipe.stages.last().unwrap().steps.iter().map(|step| &step.action).collect()
}

fn commands(recipe: &Recipe) -> Vec<String> {
    let command = |action: &Action| match action {
        Action::Run { command, .. } => Some(command.join("|")),
        _ => None,
    };
    actions(recipe).into_iter().filter_map(command).collect()
}

const STAGES: &str = r#"# syntax=docker/dockerfile:1
ARG TAG=1 BASE=img:$TAG
FROM unused
RUN false
FROM $BASE AS Tools
ARG TAG
ENV PATH=/v$TAG:$PATH \
    # a comment inside

    B="two words"
from tools
ARG B=lost C=default
copy --from=other:2 --chown=$C /a* "/b c/"
RUN echo $B
"#;

#[test]
fn arguments_have_dockers_scopes_and_unused_stages_are_left_out() {
    let options = Options { arguments: [("TAG".into(), "7".into())].into(), ..Options::default() };
    let (recipe, seen) = read(STAGES, &options).unwrap();
    assert_eq!(seen.images, ["img:7", "other:2"]);
    let bases: Vec<_> = recipe.stages.iter().map(|stage| &stage.base).collect();
    assert_eq!(bases, [&Base::Template("img:7".into()), &Base::Template("other:2".into()), &Base::Stage(0)]);
    let values = [("PATH".into(), "/v7:/opt".into()), ("B".into(), "two words".into())].into();
    assert_eq!(recipe.stages[0].steps[0].action, Action::Env { values, expand: false });

    let [copy, Action::Run { env, .. }] = actions(&recipe)[..] else { panic!("{recipe:?}") };
    let source = Source::Stage { index: 1, patterns: vec!["/a*".into()], parents: false };
    let owner = Owner::Named("default".into());
    assert_eq!(*copy, Action::Copy { source, destination: "/b c/".into(), owner, mode: None });
    assert_eq!(*env, [("C".into(), "default".into()), ("TAG".into(), "7".into())].into());
}

const DOCUMENTS: &str = "FROM a\nARG X=1\nRUN <<EOF\none\n# two\n\nEOF\nRUN cat <<A >a && cat << 'B'\n$X\nA\nb\nB\n\
    RUN echo $(( 1 << n )) '<<no' \\\n  more\nSHELL [\"bash\", \"-c\"]\nRUN [\"a\", \"$X\"]\nRUN [ -f a ]\n\
    COPY <<-one <<\"two\" /d/\n\t'$X' \\$X\n\tone\n$X\ntwo\n";

#[test]
fn here_documents_go_to_the_shell_or_become_files() {
    let (recipe, seen) = read(DOCUMENTS, &Options::default()).unwrap();
    let expected = [
        "/bin/sh|-c|one\n# two\n\n",
        "/bin/sh|-c|cat <<A >a && cat << 'B'\n$X\nA\nb\nB",
        "/bin/sh|-c|echo $(( 1 << n )) '<<no'   more",
        "a|$X",
        "bash|-c|[ -f a ]",
    ];
    assert_eq!(commands(&recipe), expected);
    let text = |name: &str, text: &str| Item::Text { name: name.into(), text: text.into(), mode: 0o644 };
    assert_eq!(seen.items, [text("one", "'1' $X\n"), text("two", "$X\n")]);
}

#[test]
fn a_file_means_the_same_as_windows_saves_it() {
    for text in [STAGES, DOCUMENTS] {
        let (plain, plain_seen) = read(text, &Options::default()).unwrap();
        let mut saved = format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes();
        saved.extend(b"# caf\xe9");
        let (recipe, seen) = read(saved, &Options::default()).unwrap();
        assert_eq!((recipe, seen.items), (plain, plain_seen.items));
    }
    let (recipe, _) = read("# escape=`\nFROM a\nRUN b\\c `\n d", &Options::default()).unwrap();
    assert_eq!(commands(&recipe), ["/bin/sh|-c|b\\c  d"]);
}

#[test]
fn mistakes_are_named_with_their_line() {
    for (text, message) in [
        (&b""[..], "line 1: the Dockerfile has no FROM"),
        (b"# a\rFROM b\r", "line 1: lines must end in LF or CRLF"),
        (b"RUN a\nFROM b", "line 1: only ARG"),
        (b"FROM a\n\nRUM b", "line 3: RUM is no instruction"),
        (b"FROM $NONE", "line 1: $NONE is empty"),
        (b"FROM --platform=linux/arm64 a", "line 1: aenv does not support the platform linux/arm64"),
        (b"FROM a\nRUN <<EOF\nb", "line 2: the here-document EOF has no end"),
        (b"FROM a\nRUN --mount=type=secret,id=b c", "line 2: aenv does not support RUN --mount=type=secret"),
        (b"FROM a\nCOPY --from=b c d\nFROM a AS b\nCOPY --from=0 c d", "line 2: b is not an earlier stage"),
        (b"FROM a\nCOPY --chmod=9 b c", "line 2: \"9\" is not a mode"),
        (b"FROM a\nCOPY b", "line 2: it needs a source and a destination"),
        (b"FROM a\nADD git@b:c.git d", "line 2: aenv does not support ADD of a Git repository"),
        (b"FROM a\nENV b=c d", "line 2: write ENV NAME=VALUE"),
        (b"FROM a\nENV b=caf\xe9", "line 2: this is not UTF-8"),
        (b"\xff\xfeF\0R\0O\0M\0", "line 1: this is not UTF-8"),
    ] {
        let said = read(text, &Options::default()).err().unwrap();
        assert!(said.starts_with(message), "{said}");
    }
}

fn pack(root: &Path, ignore: &str, choice: Choice) -> Result<(Vec<String>, String), String> {
    let (mut archive, mut bytes) = (Archive::default(), Vec::new());
    let context = Context::new(root, Ignore::new(ignore.lines()).unwrap()).unwrap();
    context.add(&mut archive, &choice).map_err(|error| error.to_string())?;
    let hash = archive.write(&mut bytes).unwrap();
    let mut tar = tar::Archive::new(&bytes[..]);
    let files = tar.entries().unwrap().map(Result::unwrap).filter(|it| !it.header().entry_type().is_dir());
    let names = files.map(|file| file.path().unwrap().iter().skip(1).collect::<std::path::PathBuf>());
    Ok((names.map(|name| name.display().to_string()).collect(), hash))
}

#[test]
fn files_are_chosen_as_docker_does() {
    let root = tempfile::tempdir().unwrap();
    for file in ["a.md", "keep.md", "src/b.md", "src/c.pyc", "deps/x/d", "deps/x/licence"] {
        fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
        fs::write(root.path().join(file), file).unwrap();
    }
    std::os::unix::fs::symlink("/", root.path().join("src/out")).unwrap();
    let ignore = "\u{feff}*.md\r\n# src\r\n !keep.md \r\n**/*.pyc\r\n/deps/\r\n!deps/*/licence";
    let choice = |pattern: &str| Choice { pattern: pattern.into(), ..Choice::default() };
    let files = |choice| pack(root.path(), ignore, choice).map(|(names, _)| names.join(" "));

    let all = "context/deps/x/licence context/keep.md context/src/b.md context/src/out";
    assert_eq!(files(choice(".")).unwrap(), all);
    assert_eq!(files(choice("*.md")).unwrap(), "keep.md");
    assert_eq!(files(choice("../*/[a-c].*")).unwrap(), "b.md");
    assert_eq!(files(choice("*.none")).unwrap(), "");
    assert_eq!(files(Choice { excludes: vec!["out".into()], ..choice("src/") }).unwrap(), "src/b.md");
    assert_eq!(files(Choice { parents: true, ..choice("deps/./**/licence") }).unwrap(), "parents/x/licence");
    assert!(files(choice("a.md")).unwrap_err().contains(".dockerignore"));
    assert!(files(choice("none")).unwrap_err().contains("not in the build's context"));
    assert!(files(choice("src/out")).unwrap_err().contains("leaves the build's context"));

    let hash = || pack(root.path(), ignore, choice(".")).unwrap().1;
    let before = hash();
    fs::write(root.path().join("a.md"), "ignored").unwrap();
    fs::File::open(root.path().join("keep.md")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(hash(), before);
    fs::write(root.path().join("keep.md"), "KEEP.md").unwrap();
    assert_ne!(hash(), before);
}
