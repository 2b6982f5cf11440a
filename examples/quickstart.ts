// A first sandbox, with E2B's JavaScript SDK: commands, files, a pause and a fork. It needs Node.js 22.19 or later.
//
//     npm install
//     eval "$(sudo aenv-server env)"
//     node quickstart.ts

import { Sandbox } from "e2b";

const sandbox: Sandbox = await Sandbox.create("base");
try {
  await sandbox.files.write("notes", "past");
  const greeting = await sandbox.commands.run("echo hello from $(uname -s)");
  console.log(greeting.stdout.trim());

  // A paused sandbox holds no memory and no CPU. Any process can resume it by its ID.
  await sandbox.pause();
  const resumed = await Sandbox.connect(sandbox.sandboxId);

  for (const [number, child] of (await resumed.fork({ count: 2 })).entries()) {
    if (child instanceof Error) {
      throw child;
    }
    await child.commands.run(`printf ', future ${number}' >>notes`);
    console.log(`child ${number}:`, await child.files.read("notes"));
    await child.kill();
  }
  console.log("parent:", await resumed.files.read("notes"));
} finally {
  await sandbox.kill();
}
