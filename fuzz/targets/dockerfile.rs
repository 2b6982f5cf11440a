//! A Dockerfile with its variables and here-documents, and the same text as a `.dockerignore`.

#![no_main]

use aenv_recipe::context::Ignore;
use aenv_recipe::dockerfile::{Cause, Image, Item, Options, Surroundings, translate};

const SEEDS: [&str; 6] = [
    "ARG T=1 B=img:$T\nFROM --platform=$TARGETPLATFORM $B AS one\nARG T\nENV P=/v${T:-x}:$PATH \\\n # c\n Q=\"a b\"\n\
     FROM one\nCOPY --from=one --chown=1:2 --chmod=755 /a* \"/b c/\"\nCOPY --from=0 --parents a/./b /\n",
    "FROM a\nARG X=1\nRUN <<EOF\n#!/bin/sh\nEOF\nRUN cat <<A && cat << 'B'\n$X\nA\nb\nB\nCOPY <<-one /d/\n\t$X\n\tone\n",
    "# escape=`\nFROM scratch\nSHELL [\"bash\", \"-c\"]\nRUN [\"a\"]\nUSER u:g\nWORKDIR w `\n x\nCMD a\nENTRYPOINT [\"b\"]\n",
    "FROM a\nARG V=a.b.c\nENV A=${V#*.} B=${V%%.*} C=${V//./-} D=${V:+'x'} E=${V?no} F=${V##[a-c]}\nENV G h i\n",
    "FROM a\nRUN --mount=type=bind,from=b,source=/s,target=/t --mount=type=cache,target=/c x\n\
     ADD --checksum=sha256:0 https://a.example/b /\nADD --exclude=*.o a.tar /\nHEALTHCHECK --interval=1s CMD x\n\
     LABEL a=b\nEXPOSE 1\nVOLUME /v\nONBUILD RUN x\n",
    "**/*.o\n!keep/[a-z]?\n/a/../b\\*\n",
];

struct Anything;

impl Surroundings for Anything {
    async fn image(&mut self, reference: &str) -> Result<Image, Cause> {
        Ok(Image { id: reference.into(), env: [("PATH".into(), "/bin".into())].into(), has_workdir: false })
    }

    async fn provide(&mut self, _: Vec<Item>) -> Result<String, Cause> {
        Ok("0".repeat(64))
    }
}

libfuzzer_sys::fuzz_target!(init: aenv_fuzz::sow(SEEDS), |text: &[u8]| {
    match futures::executor::block_on(translate(text, &Options::default(), &mut Anything)) {
        Ok(recipe) => drop(recipe.check()),
        Err(error) => assert!(error.line > 0, "{error}"),
    }
    let _ = Ignore::new(String::from_utf8_lossy(text).lines().take(3));
});
